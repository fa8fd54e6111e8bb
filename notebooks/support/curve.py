"""Drawing sampled functions on the paper's 1D problem."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes

from repulsive import plots
from repulsive.paper import truth
from support.style import INK, colour

GRID = np.linspace(-0.5, 0.5, 201)
_INDISTINCT = 0.008  # Inputs closer than this fall on one dot.


def draw_functions(
    ax: Axes, functions: Any, x: Any, y: Any, method: str, samples: int = 12, title: str = ""
) -> None:
    """Functions' values on ``GRID``, with the truth and the data."""
    plots.band(GRID, functions, ax=ax, samples=samples, color=colour(method))
    ax.plot(GRID, truth(GRID), color=INK, linestyle=":", linewidth=1.5, label="truth")
    ax.plot([], [], "--", color=colour(method), linewidth=1.4, label="first member")
    draw_data(ax, x, y)
    ax.set(title=title or method, xlim=(-0.5, 0.5), ylim=(-4, 3), xlabel="$x$")
    ax.set_xticks([-0.4, 0, 0.4])


def draw_data(ax: Axes, x: Any, y: Any) -> None:
    """A dot for each point, or a ring if an earlier one would hide it."""
    hidden = np.tril(np.abs(x[:, None] - x) < _INDISTINCT, -1).any(1)
    ax.plot(x[~hidden], y[~hidden], "o", color=INK, markersize=3.5, label="data")
    if hidden.any():
        ring = {"markerfacecolor": "none", "markersize": 7, "markeredgewidth": 0.9}
        ax.plot(x[hidden], y[hidden], "o", color=INK, label="two points", **ring)
