"""Drawing the four rooms."""

from collections.abc import Mapping, Sequence

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes

from repulsive.envs import FourRooms
from support.style import INK


def draw_layout(ax: Axes, maze: FourRooms, seen: np.ndarray) -> None:
    picture = np.where(maze.walls[..., None], 0.6, np.full(3, 0.97))
    picture[*np.array(maze.cells)[seen].T] = 0, 0.5, 0.5
    picture[*np.array(list(maze.rewards)).T] = 0.6, 0.85, 1
    ax.imshow(picture)
    ax.set_title("layout")
    ax.set_axis_off()


def draw_maps(
    axes: Sequence[Axes],
    maze: FourRooms,
    maps: Mapping[str, np.ndarray],
    seen: np.ndarray,
    bar: bool = True,
    signed: bool = False,
) -> None:
    """A value for each cell, clamped to [0, 1] or [-1, 1], with dots on the seen cells."""
    colours = plt.get_cmap("RdBu_r" if signed else "magma").with_extremes(bad="0.6")
    low, dots = (-1, INK) if signed else (0, "#44CCBB")
    rows, columns = np.array(maze.cells).T
    for ax, (title, values) in zip(axes, maps.items(), strict=True):
        picture = np.full(maze.walls.shape, np.nan)
        picture[rows, columns] = values
        image = ax.imshow(picture, colours, vmin=low, vmax=1)
        ax.plot(columns[seen], rows[seen], ".", color=dots, markersize=2)
        ax.set_title(title)
        ax.set_axis_off()
    if bar:
        beside = ax.inset_axes((1.04, 0, 0.06, 1))
        ax.figure.colorbar(image, cax=beside, ticks=np.linspace(low, 1, 3))


def draw_frames(axes: Sequence[Axes], frames: np.ndarray, title: str = "") -> None:
    for ax, frame in zip(axes, frames, strict=True):
        ax.imshow(frame.round().clip(0, 255).astype(np.uint8))
        ax.set_axis_off()
    axes[0].set_title(title)
