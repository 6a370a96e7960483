"""Checkpoints of a replay buffer: their files, the episodes in one, and the overlap of several."""
