"""seqloader beside its peers and the limits of the machine. Run `python -m benchmarks --help`."""
