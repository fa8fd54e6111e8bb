"""Statistics of one column that a few wild values do not move."""

import numpy as np

_JUMP = 5
_MOST_WILD = 0.05


def is_wild(values: np.ndarray) -> np.ndarray:
    """The few values that lie beyond a jump in the distance from the median.

    A heavy tail thins out step by step. A typing error or a code like 9999 stands alone.
    """
    distances = np.abs(values - np.median(values)) if len(values) else values
    ordered = np.sort(distances[distances > 0])
    most = min(max(3, int(_MOST_WILD * len(ordered))), len(ordered) // 8)
    tail = ordered[len(ordered) - most - 1 :]
    tame = tail[:-1][tail[1:] > _JUMP * tail[:-1]]
    return distances > tame.min(initial=np.inf)


def centre_and_scale(values: np.ndarray) -> tuple[float, float]:
    """The mean and the standard deviation, at any offset and size. A constant's scale is 0."""
    median = float(np.median(values))
    reach = float(np.abs(values - median).max())
    if reach <= 2 * np.spacing(abs(median)):  # Constant, but for rounding.
        return median, 0.0
    relative = (values - median) / reach
    return median + reach * float(relative.mean()), reach * float(relative.std())


def rounded(values: np.ndarray) -> np.ndarray:
    """Float32, less the last bits: those depend on the units, and training amplifies them."""
    return (np.rint(values * 2.0**14) / 2**14).astype(np.float32)
