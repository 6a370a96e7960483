"""`python -m seqloader_worker` is `seqloader-worker`."""

from seqloader_worker.cli import main

main()
