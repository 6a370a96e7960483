"""The decode-once cache: a folder of pack files, within a budget."""
