"""What a worker computes: chunks, written straight into their columns of a batch. No torch here."""
