"""Gen-DGRL: its archives, and the Procgen episode in each of their files."""
