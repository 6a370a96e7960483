"""From names to `Episodes`: finding recordings, indexing them, and choosing among the result."""
