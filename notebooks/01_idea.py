# %% [markdown]
# # The idea
#
# A network that fits its data can do anything where there is none. We would like to see that
# freedom: to draw many networks that agree on the data and disagree elsewhere. Their spread then
# shows what the data leaves open.
#
# The usual way is an *ensemble*: train several networks, its *members*, from different random
# weights. [Wabartha and others](../book/bibliography.md) observe that such networks are too alike,
# and add a term to the loss that pushes them apart. Here are both ways, on ten points from the left
# half of a curve.

# %%
from repulsive import LogUniform, NearData, Repulsive, fit, mlp
from repulsive.paper import ten_points, truth

x, y = ten_points()
make = lambda: mlp(1, 1)  # two hidden layers of 64 ReLU units

plain = fit(make, x, y, members=50, steps=5000, seed=1)

reference = fit(make, x, y, members=1, steps=5000, seed=0)
sigmas = LogUniform(1e-3, 10**-0.5)
method = Repulsive(reference, NearData(0.3), n_points=20, weight=3e-3, bandwidth=sigmas)
repelled = fit(make, x, y, method, members=50, steps=5000, seed=1)

# %% tags=["remove-input"]
from support.style import GREY, INK, panels  # This also sets the look of the figures.

# %% tags=["nbval-ignore-output"]
import matplotlib.pyplot as plt
import numpy as np

from repulsive import plots

grid = np.linspace(-0.5, 0.5, 201)


def draw(ax, ensemble, title, colour):
    plots.band(grid, ensemble(grid), ax=ax, samples=50, color=colour)
    ax.plot(grid, truth(grid), "k:", label="truth")
    ax.plot(x, y, "ko", fillstyle="none", label="data")
    ax.set(title=title, xlabel="$x$", xlim=(-0.5, 0.5), ylim=(-4, 3))


_, (left, right) = plt.subplots(1, 2, sharey=True)
draw(left, plain, "plain ensemble", "C0")
draw(right, repelled, "repulsion", "C1")
left.legend(loc="upper left")
plt.show()

# %% tags=["remove-input", "nbval-ignore-output"]
from support.page import caption

caption(
    "idea",
    f"""Fifty networks, with their mean (thick) and a band of two standard deviations. The dashed
    line picks out one network. Of the ten rings of data, {np.sum(np.diff(np.sort(x)) < 0.01)} pairs
    nearly coincide. The right panel is that of the paper's Figure 1.""",
    """Two plots of a curve with two peaks, with data only on the first. Plain networks all miss
    the second peak. Repelled networks fan out widely enough to include it.""",
)

# %% [markdown]
# Look at the right half of each panel. The plain networks all slope downwards there, and they are
# all wrong: nothing in their spread warns of the second peak. The repelled networks fit the same
# ten points, then fan out.
#
# ## The loss
#
# First train an ordinary network $g$, the *reference*. Choose some *repulsive points*
# $\mathbb{X}$, inputs that need no labels. Then train a new network $f$ on the paper's Equation 1:
#
# $$
# \begin{aligned}
# \mathcal{L}(f) = {} & \frac{1}{n} \sum_{i=1}^{n} \big(f(x_i) - y_i\big)^2 \\
# & + \frac{\lambda}{n_\mathbb{X}} \sum_{x \in \mathbb{X}}
# e^{-\left(f(x) - g(x)\right)^2 / 2\sigma^2}
# \end{aligned}
# $$
#
# The first term is the usual *error*. The second, the *similarity*, is a bump of width $\sigma$
# centred on the reference's prediction. To lower it, $f$ must slide off the bump, upwards or
# downwards. So there are three settings:
#
# - the *weight* $\lambda$ says how hard to push. It is small, so that the data wins wherever there
#   is any;
# - the *bandwidth* $\sigma$ says how far. A few $\sigma$ away from $g$, the push stops. Each member
#   draws its own, evenly on a log scale;
# - the points $\mathbb{X}$ say where. Here they are training inputs plus Gaussian noise.
#
# In plain PyTorch, for one network, Equation 1 is this loop. Copy it freely.

# %%
import torch


def train(f, g, x, y, points, weight, sigma, steps):
    optimiser = torch.optim.Adam(f.parameters(), lr=1e-3)
    for _ in range(steps):
        error = ((f(x).reshape(y.shape) - y) ** 2).mean()  # y may be (n,) or (n, outputs)
        gap = f(points) - g(points).detach()
        similarity = torch.exp(-(gap**2) / (2 * sigma**2)).mean()
        optimiser.zero_grad()
        (error + weight * similarity).backward()
        optimiser.step()
    return f


# %% [markdown]
# The library's `fit` trains all members at once, but it does the same arithmetic. To check, give
# both the same starting weights and the same points, in double precision.

# %% tags=["nbval-ignore-output"]
import copy

torch.manual_seed(0)
start, g = make().double(), copy.deepcopy(reference.member(0)).double()
one = Repulsive(g, NearData(0.3), n_points=20, weight=3e-3, bandwidth=0.2)
library = fit(lambda: copy.deepcopy(start), x, y, one, members=1, steps=500)

points = library.draws["points"][0]
rows = torch.tensor(x)[:, None], torch.tensor(y)
by_hand = train(start, g, *rows, points, weight=3e-3, sigma=0.2, steps=500)

difference = (library(points)[0] - by_hand(points)).abs().max().item()
print(f"largest difference: {difference:.0e}")

# %% [markdown]
# ## Watching the members spread
#
# Drag the slider. The right panel shows both terms of the loss, where the *penalty* is the
# similarity term. The members first learn the data, which pulls much harder than the repulsion.
# Once the error is small, the weak push is all that is left, and they drift apart.

# %% tags=["hide-input", "nbval-ignore-output"]
from support.explorer import Explorer


def after(steps):
    # The same seed repeats the same fit, so a shorter one is a snapshot of a longer one.
    ensemble = fit(make, x, y, method, members=20, steps=steps, seed=1)
    drawing, (left, right) = panels(1, 2, width_ratios=[3, 2])
    draw(left, ensemble, f"step {steps}", "C1")
    left.plot(grid, reference(grid)[0], color=GREY, label="reference")
    left.legend(loc="upper left")
    plots.loss_history(repelled.history, ax=right).axvline(steps, color=INK, linewidth=1)
    right.set(xscale="log", xlim=(1, 5000), ylim=(1e-6, 3), title="the two terms")
    right.legend(loc="upper right", ncols=2, columnspacing=1, handlelength=1)
    return drawing


snapshots = [1, 10, 30, 60, 100, 150, 200, 300, 500, 800, 1200, 2000, 3000, 5000]
Explorer(after, {"step": snapshots}, "Twenty members and the two loss terms as training goes on.")

# %% [markdown]
# ## Verdict

# %% tags=["remove-input", "nbval-ignore-output"]
from support.page import say

spread = {name: e([0.4]).std().item() for name, e in [("plain", plain), ("repelled", repelled)]}
error = repelled.history.error[:, -1].sqrt().mean().item()
say(f"""
    After 500 steps the library and the plain loop differ by at most {difference:.0e}. At
    $x = 0.4$, far from the data, repulsion takes the members' standard deviation from
    {spread["plain"]:.2f} to {spread["repelled"]:.2f}. Their error at the data is {error:.3f}
    (root mean square).
""")

# %% tags=["hide-input"]
from support.page import checks

with checks():
    assert difference < 1e-6
    assert spread["repelled"] > 2.5 * spread["plain"]
    assert error < 0.05
    assert np.all(plain([0.3]).numpy() < truth(0.3))

# %% [markdown]
# ## What we had to choose
#
# - The paper calls the error both a Euclidean distance and a mean squared error. We use the latter.
# - It writes the noise as $\mathcal{N}(0, 0.3)$. We read 0.3 as a standard deviation.
# - We train for 5,000 steps, where the paper has 10,000 epochs. [The gaps](06_gaps.ipynb) checks
#   what that changes.
#
# ## Something to try
#
# Set `weight=0` in the first cell, and run the page again: the two panels become the same. Then put
# the weight back, and try `NearData(0.02)`. With every repulsive point next to the data, is the
# push still felt far away?
