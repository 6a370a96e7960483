"""The `seqloader` command. Whatever is slow to import is imported by the command that uses it."""

from seqloader.cli.app import app

__all__ = ["app", "main"]


def main() -> None:
    app(prog_name="seqloader")
