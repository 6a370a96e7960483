"""HDF5 layouts."""
