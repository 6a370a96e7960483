"""Other loaders, each with its best settings and with time-major, contiguous batches."""
