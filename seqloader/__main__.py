"""`python -m seqloader`."""

from seqloader.cli import main

if __name__ == "__main__":
    main()
