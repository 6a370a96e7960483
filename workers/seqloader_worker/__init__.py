"""The seqloader-worker service: sockets, processes and access control."""
