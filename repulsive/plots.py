"""Plots in one call. Each draws on ``ax``, or on the current axes, and returns them."""

from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import torch
from matplotlib.axes import Axes
from scipy import stats

from repulsive.ensemble import History
from repulsive.scores import covered
from repulsive.validation import convert_finite


def band(
    x: Any,
    functions: Any,
    *,
    ax: Axes | None = None,
    sds: float = 2,
    samples: int = 10,
    **style: Any,
) -> Axes:
    """The mean of sampled functions, a band around it, and some of them. The first is dashed.

    Args:
        x: One input column, ``(rows,)`` or ``(rows, 1)``, in any order.
        functions: Their values, ``(members, rows)`` or ``(members, rows, 1)``.
        ax: The axes to draw on.
        sds: The band's half-width, in standard deviations.
        samples: How many of the functions to draw.
        style: Options of the mean's line, such as ``color`` and ``label``.
    """
    x, functions = _convert_array("x", x, 1), _convert_array("functions", functions, 2)
    if functions.shape[1] != len(x):
        raise ValueError(f"functions must be (members, {len(x)}); got {functions.shape}")
    x, functions = np.sort(x), functions[:, x.argsort()]
    ax = ax or plt.gca()
    colour = _draw_line_with_band(ax, x, functions.mean(0), sds * functions.std(0), style)
    for function in functions[1:samples]:
        ax.plot(x, function, color=colour, linewidth=0.6, alpha=0.45)
    if samples:
        ax.plot(x, functions[0], color=colour, linewidth=1.4, linestyle="--")
    return ax


def loss_history(history: History, *, ax: Axes | None = None) -> Axes:
    """Both terms of the loss by step: the members' median, and the middle 80% of them.

    Args:
        history: An ensemble's ``history``.
        ax: The axes to draw on.
    """
    ax = ax or plt.gca()
    for name, values in ("error", history.error), ("penalty", history.penalty):
        if values.any():
            low, median, high = np.quantile(values.double().numpy(), [0.1, 0.5, 0.9], axis=0)
            (line,) = ax.plot(median, label=name)
            ax.fill_between(range(len(low)), low, high, color=line.get_color(), alpha=0.2, lw=0)
    # A vanished penalty would stretch the axis over dozens of empty decades.
    ax.set(xlabel="step", ylabel="loss", yscale="log")
    ax.set_ylim(bottom=max(ax.get_ylim()[0], 1e-8 * ax.get_ylim()[1]))
    ax.legend()
    return ax


def calibration(y: Any, mean: Any, std: Any, *, ax: Axes | None = None, **style: Any) -> Axes:
    """How often central intervals hold ``y``, against how often they should.

    Below the diagonal they are too narrow.

    Args:
        y: The true values, ``(rows,)``.
        mean: The predictions, ``(rows,)``.
        std: Their standard deviations, ``(rows,)``.
        ax: The axes to draw on.
        style: Options of the line, such as ``color`` and ``label``.
    """
    y, mean, std = (
        _convert_array("y", y, 1),
        _convert_array("mean", mean, 1),
        _convert_array("std", std, 1),
    )
    levels = np.linspace(0.01, 0.99, 50)
    ax = ax or plt.gca()
    ax.plot([0, 1], [0, 1], color="0.6", linewidth=1, linestyle=":")
    ax.plot(levels, [covered(y, mean, std, level).mean() for level in levels], **style)
    ax.set(xlabel="stated coverage", ylabel="observed coverage")
    return ax


def learning_curve(returns: Any, *, ax: Axes | None = None, **style: Any) -> Axes:
    """The mean return by episode, with its 95% interval over runs.

    Args:
        returns: ``(runs, episodes)``: the returns, or any other measure of an episode.
        ax: The axes to draw on.
        style: Options of the line, such as ``color`` and ``label``.
    """
    returns = _convert_array("returns", returns, 2)
    runs, episodes = returns.shape
    half = stats.t.ppf(0.975, runs - 1) * stats.sem(returns) if runs > 1 else 0
    ax = ax or plt.gca()
    _draw_line_with_band(ax, np.arange(1, episodes + 1), returns.mean(0), half, style)
    ax.set(xlabel="episode", ylabel=ax.get_ylabel() or "return")
    return ax


def _draw_line_with_band(ax: Axes, x: Any, middle: Any, half: Any, style: dict[str, Any]) -> Any:
    colour = ax.plot(x, middle, **style)[0].get_color()
    ax.fill_between(x, middle - half, middle + half, color=colour, alpha=0.18, linewidth=0)
    return colour


def _convert_array(name: str, values: Any, axes: int) -> np.ndarray:
    array = convert_finite(name, values, torch.float64).cpu().numpy()
    if array.ndim < axes or array.shape[axes:] not in ((), (1,)):
        raise ValueError(f"{name} must have {axes} axes, for one output; got shape {array.shape}")
    return array.reshape(array.shape[:axes])
