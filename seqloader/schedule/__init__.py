"""Which steps go where in which batch: a pure function of the seed and the episodes' lengths."""
