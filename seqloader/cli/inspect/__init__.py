"""`seqloader inspect`: a dataset in figures, on the terminal or as a report."""
