"""Getting orders to workers and blocks back: in this process, on this host, or on others."""
