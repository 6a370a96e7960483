"""`seqloader preview`: real batches as a picture or a video."""
