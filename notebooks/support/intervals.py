"""95% intervals, for tables, plots and checks."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from scipy import stats

from support.style import colour


def mean_interval(values: Any) -> tuple[float, float]:
    """The mean of independent values, and the half-width of Student's interval."""
    values = np.asarray(values, float)
    half = stats.t.ppf(0.975, len(values) - 1) * values.std(ddof=1) / len(values) ** 0.5
    return values.mean(), half


def plus_minus(values: Any, form: str = ".2f") -> str:
    mean, half = mean_interval(values)
    return f"{mean:{form}} ± {half:{form.lstrip('+')}}".replace("-", "−")


def above_zero(differences: Any) -> bool:
    """Whether the whole interval of paired differences is positive."""
    mean, half = mean_interval(differences)
    return bool(mean > half)


def share_interval(flags: Any) -> tuple[float, float]:
    """Wilson's interval for the share of true flags."""
    return stats.binomtest(int(np.sum(flags)), len(flags)).proportion_ci(method="wilson")


def share(flags: Any) -> str:
    low, high = share_interval(flags)
    return f"{np.sum(flags)}/{len(flags)} ({100 * low:.0f}–{high:.0%})"


def assert_alike(live: Any, stored: Any, slack: float) -> None:
    """Paired results agree on average, within ``slack`` plus three standard errors."""
    gaps = np.asarray(live, float) - np.asarray(stored, float)
    allowed = slack + 3 * gaps.std(ddof=1) / len(gaps) ** 0.5
    assert abs(gaps.mean()) <= allowed, f"stale study: the live slice is off by {gaps.mean():.3g}"


def forest(ax: Axes, groups: Mapping[str, Any], offset: float = 0, **marks: Any) -> None:
    """Each group's mean and interval, on a row of its own."""
    for row, (name, values) in enumerate(groups.items()):
        mean, half = mean_interval(values)
        ax.errorbar(mean, row + offset, xerr=half, fmt="o", color=colour(name), **marks)
    ax.set_yticks(range(len(groups)), list(groups))
    ax.set_ylim(len(groups) - 0.4, -0.6)
    ax.grid(axis="x", color="0.92")
