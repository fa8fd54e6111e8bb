"""Drawing what an agent on the line believed, and planned to do."""

from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes

from repulsive import Rollouts, bimodal_reward
from repulsive.paper import Diary
from support.style import INK, colour


def draw_plan(ax: Axes, diary: Diary, rollouts: Rollouts, run: int, episode: int, name: str) -> Any:
    """The sampled reward and the plan with which a run began an episode, counted from 0.

    Returns the plan's coloured strip, for a colour bar.
    """
    page = {key: values[run] for key, values in diary[episode - 1].items()}
    # Moves that would leave the line stop at its end, so show the move that really happens.
    moves = (np.arange(10) + page["moves"]).clip(0, 9) - np.arange(10)
    strip = ax.imshow(
        moves[None], plt.get_cmap("RdYlBu_r", 7), vmin=-3.5, vmax=3.5, alpha=0.4, aspect="auto",
        extent=(-1 / 18, 19 / 18, -0.5, 1.5),
    )  # fmt: skip
    visited = np.unique([e.observations[1:] for e in rollouts.episodes[run][:episode]])
    grid = diary.positions
    ax.plot(grid, bimodal_reward(grid), ":", color=INK, linewidth=1.3, label="truth")
    ax.plot(grid, page["reward"], color=colour(name), linewidth=2.2, label="sampled reward")
    ax.plot(visited, bimodal_reward(visited), "o", color=INK, markersize=4.5, label="visited")
    if "points" in page:
        heights = np.interp(page["points"], grid, page["reward"]).clip(-0.45, 1.45)
        ax.plot(page["points"], heights, "x", color=INK, markersize=8, label="repulsive points")
        ax.text(0, 1.3, f"σ = {page['sigma']:.3f}")
    ax.set(xlabel="position", ylim=(-0.5, 1.5), yticks=[0, 0.5, 1], xticks=[0, 0.5, 1])
    return strip


def explain_plans(axes: Any, strip: Any) -> None:
    """Add the colour bar and the legend that plans side by side share."""
    drawing = axes[0].figure
    drawing.colorbar(strip, ax=axes, label="planned move", ticks=range(-3, 4), aspect=25)
    drawing.legend(*axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=2)
