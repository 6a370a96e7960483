"""Each module writes a small dataset in one format, and returns the steps that it holds."""
