"""The `seqloader` command. Whatever is slow to import is imported by the command that uses it."""


def main() -> None:
    from seqloader.cli.app import app  # not above, as reader processes have no use for it

    app(prog_name="seqloader")
