"""How a soak fails."""

import numpy as np


class WrongError(Exception):
    """The loader did something that it must not."""


def require(holds: object, what: str) -> None:
    if not np.all(holds):
        raise WrongError(what)
