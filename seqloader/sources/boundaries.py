"""Finding episodes in columns that hold them end to end."""

from typing import Any

import numpy as np
import numpy.typing as npt


def split_at_ends(
    terminals: npt.ArrayLike, timeouts: npt.ArrayLike | None = None
) -> list[tuple[int, int, bool]]:
    """(start, stop, terminated) of each episode, from flags that are set on last steps.

    A time-out ends an episode too, and so does the end of the rows. Neither is a termination,
    unless that step is also terminal.
    """
    terminal = flags(terminals)
    last = terminal.copy()
    if timeouts is not None:
        if len(timeout := flags(timeouts)) != len(terminal):
            raise ValueError(
                f"there are {len(terminal):,} end flags and {len(timeout):,} time-outs"
            )
        last |= timeout
    last[-1:] = True
    stops = (np.flatnonzero(last) + 1).tolist()
    return list(zip([0, *stops], stops, terminal[last].tolist(), strict=False))


def flags(column: npt.ArrayLike) -> npt.NDArray[np.bool_]:
    """One bool a step, from numbers of any type in the shape (N,) or (N, 1)."""
    values: npt.NDArray[Any] = np.asarray(column)
    if values.dtype.kind not in "biuf" or values.ndim == 0 or values.size != len(values):
        found = f"{values.dtype}{list(values.shape)}"
        raise ValueError(f"the flags that bound episodes are {found}, not one number a step")
    if np.isnan(values).any():
        raise ValueError("the flags that bound episodes hold NaN")
    return values.reshape(-1).astype(bool)
