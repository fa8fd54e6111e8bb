"""One look for every figure, and one colour for each method."""

from typing import Any

import matplotlib.pyplot as plt
from IPython import get_ipython
from matplotlib_inline.backend_inline import set_matplotlib_formats

# Okabe and Ito's palette, with two from Paul Tol's: both are safe for colour-blind readers.
ORANGE, SKY, GREEN, BLUE = "#E69F00", "#56B4E9", "#009E73", "#0072B2"
RED, PINK, INDIGO, WINE, GREY, INK = (
    "#D55E00",
    "#CC79A7",
    "#332288",
    "#882255",
    "#777777",
    "#222222",
)
_FAMILIES = {
    "default": WINE,
    "optimistic repulsion": WINE,
    "repulsi": RED,
    "prior": GREEN,
    "dropout": SKY,
    "greedy": SKY,
    "bootstrap": ORANGE,
    "anchoring": PINK,
    "plain": BLUE,
    "deep ensemble": BLUE,
    "GP": INDIGO,
    "PSRL": INDIGO,
}
WIDTH = 6.4  # Inches. Any wider, and the labels would be too small on a phone.


def colour(method: str) -> str:
    """The colour of a method, and of its variants."""
    return next((shade for word, shade in _FAMILIES.items() if word in method), GREY)


def panels(rows: int = 1, columns: int = 1, height: float = 3.0, **options: Any) -> Any:
    """``plt.subplots`` at the width of the page."""
    return plt.subplots(rows, columns, figsize=(WIDTH, height), **options)


plt.rcParams.update(
    {
        "figure.constrained_layout.use": True,
        "figure.figsize": (WIDTH, 3.0),
        "font.size": 10.5,
        "axes.titlesize": 11,
        "axes.titlelocation": "left",
        "axes.spines.top": False,
        "axes.spines.right": False,
        "axes.edgecolor": GREY,
        "axes.prop_cycle": plt.cycler(color=[BLUE, RED, GREEN, ORANGE, PINK, SKY]),
        "xtick.color": GREY,
        "ytick.color": GREY,
        "xtick.labelcolor": INK,
        "ytick.labelcolor": INK,
        "legend.frameon": False,
        "legend.fontsize": 9.5,
        "lines.linewidth": 1.8,
    }
)
if get_ipython():
    set_matplotlib_formats("retina", bbox_inches=None)
