"""A long run under faults, which checks every step. Run `python -m soak` in a checkout."""
