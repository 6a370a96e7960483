"""The trainer's side: ordering chunks, turning blocks into batches, and carrying state."""
