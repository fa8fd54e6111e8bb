# %% [markdown]
# # Against other ways to be unsure
#
# Other methods also draw a different function each time. Do any of them allow for the unseen peak?
#
# The paper makes two claims. **C1:** the band of repelled networks covers the true curve, and they
# still fit the data. **C2:** dropout and anchoring give too little diversity, and the bootstrap
# gets its diversity by neglecting some of the data. These rivals work as follows.
#
# - **Dropout** silences random units in training. Keeping one random mask afterwards gives one
#   function.
# - **The bootstrap** trains each member on its own resample of the data, drawn with replacement.
# - **Anchoring** pulls each member's weights towards their own random starting values.
#
# ## The experiment

# %% tags=["parameters"]
SEED, STEPS, NOISE = 0, 5000, 0.3

# %% tags=["experiment"]
from repulsive import Bootstrap, LogUniform, NearData, Repulsive, fit, mlp
from repulsive.paper import MeanAnchored, ten_points

x, y = ten_points(2020 + SEED)


def train(method=None, members=50, seed=2 * SEED + 1, steps=STEPS, **layers):
    return fit(lambda: mlp(1, 1, **layers), x, y, method, members=members, steps=steps, seed=seed)


reference = train(members=1, seed=2 * SEED)
sigmas = LogUniform(1e-3, 10**-0.5)
ensembles = {
    "dropout 0.2": train(dropout=0.2, fixed_mask=True),
    "dropout 0.5": train(dropout=0.5, fixed_mask=True),
    "bootstrap": train(Bootstrap(), dropout=0.1),  # dropout in training only, as in appendix A
    "anchoring": train(MeanAnchored(1e-4)),
    "plain ensemble": train(),
    "repulsion": train(Repulsive(reference, NearData(NOISE), weight=3e-3, bandwidth=sigmas)),
}

# %% tags=["hide-input", "nbval-ignore-output"]
from support.curve import GRID, draw_functions
from support.explorer import Explorer
from support.page import checks, figure, say, table, verdict
from support.style import GREY, INK, panels

drawing, axes = panels(3, 2, height=7, sharex=True, sharey=True)
for ax, (name, ensemble) in zip(axes.flat, ensembles.items(), strict=False):
    draw_functions(ax, ensemble(GRID), x, y, name)
    ax.label_outer()
axes[0, 0].legend(loc="lower left", labelspacing=0.2)
figure(
    drawing,
    "comparison",
    """The paper's Figure 1, with its Figure 3 (dropout 0.5) and a plain ensemble. Each panel has
    the mean of 50 functions, a band of two standard deviations, and twelve of the functions.""",
    """Six plots of sampled functions. Only the band of repulsion holds the whole second peak of
    the true curve.""",
)

# %% [markdown]
# Read each panel twice. On the left, the band should pinch at the data. On the right, it should
# hold the dotted curve.
#
# ## Two second looks at the rivals
#
# Our dropout masks units, as it did in training, but appendix A masks single weights. And the paper
# does not give anchoring's *prior*, the range of functions that it expects before any data. Above,
# it is that of the authors' follow-up, PyTorch's narrow initial weights.
# [Anchoring's own code](../book/bibliography.md) draws the first layer from a far broader one. We
# add both alternatives.

# %% tags=["experiment"]
import copy

import torch

from repulsive import Anchored, FixedDropout
from repulsive.paper import wide_prior

torch.manual_seed(SEED)
for rate in 0.2, 0.5:
    masked = copy.deepcopy(ensembles[f"dropout {rate}"]).requires_grad_(False)
    for layer in masked.modules():
        if isinstance(layer, FixedDropout):
            layer.mask.fill_(1)
        if isinstance(layer, torch.nn.Linear):
            torch.nn.functional.dropout(layer.weight, rate, inplace=True)
    ensembles[f"dropout {rate}, weights"] = masked

ensembles["wide anchoring"] = train(Anchored(1e-4, wide_prior(64)))

# %% tags=["hide-input", "nbval-ignore-output"]
drawing, axes = panels(1, 2, height=2.7, sharey=True)
for ax, name in zip(axes, ["dropout 0.2, weights", "wide anchoring"], strict=True):
    draw_functions(ax, ensembles[name](GRID), x, y, name)
figure(
    drawing,
    "second-looks",
    "Dropout with a mask on every layer's weights, and anchoring with a broad prior.",
    "Masked weights blur the fit and miss the peak. The band of wide anchoring holds the peak.",
)

# %% [markdown]
# *Coverage* is the share of the unseen half, $0 < x \le 0.5$, where the band holds the curve. But
# any band covers if it is wide enough. So we also give the *CRPS* (continuous ranked probability
# score), which is like a mean absolute error for a whole distribution: it punishes both a miss and
# needless width. Lower is better. *Training RMSE* is a member's root mean square error at the ten
# points, averaged over members.

# %% tags=["experiment", "hide-input"]
from benchmarks.claims import measures

results = {name: measures.of_functions(ensemble, x, y) for name, ensemble in ensembles.items()}

# %% tags=["remove-input", "nbval-ignore-output"]
forms = {"coverage": ".0%", "CRPS": ".2f", "sd unseen": ".2f", "training RMSE": ".3f"}
rows = {name: {k: format(results[name][k], forms[k]) for k in forms} for name in sorted(results)}
table(rows, "method")

# %% [markdown]
# ## When all members share their repulsive points
#
# Above, each member drew its own twenty points. The paper also mentions functions for one fixed
# set. Anything with a `sampler` can supply the points.

# %%
import numpy as np

rng = np.random.default_rng(SEED)
points = torch.tensor(rng.choice(x, (20, 1)) + rng.normal(0, NOISE, (20, 1))).float()


class TheSamePoints:
    def sampler(self, member):
        return lambda count: points


sharing = train(Repulsive(reference, TheSamePoints(), weight=3e-3, bandwidth=sigmas), members=20)

# %% tags=["hide-input", "nbval-ignore-output"]
drawing, ax = panels()
draw_functions(ax, sharing(GRID), x, y, "repulsion", samples=20, title="one set of points")
ax.plot(GRID, reference(GRID)[0], color=GREY, label="reference")
ax.plot(points, reference(points)[0], "x", color=INK, label="repulsive points")
ax.legend(loc="lower left", labelspacing=0.1)
shared = measures.of_functions(sharing, x, y)
figure(
    drawing,
    "fixed-points",
    f"""Twenty functions that share their repulsive points (the paper's section 3.1 mentions this
    case, and has no numbered figure for it). Only their starting weights and bandwidths differ.
    The band covers {shared["coverage"]:.0%} of the unseen half.""",
    "Functions pass above or below the reference at the crosses that lie outside the data.",
)

# %% [markdown]
# ## What the three settings do
#
# Move one slider at a time. The ten members always start from the same weights, so at
# $\lambda = 0$ the other sliders do nothing. With a small $\sigma$ they stay near the reference.

# %% tags=["hide-input", "nbval-ignore-output"]
from functools import cache


@cache
def ten_members(weight=0, bandwidth=1, count=1):
    method = Repulsive(
        reference, NearData(NOISE), n_points=count, weight=weight, bandwidth=bandwidth
    )
    ensemble = train(method, members=10, steps=1500)
    return ensemble(GRID), measures.of_functions(ensemble, x, y)


def with_settings(weight, bandwidth, count):
    functions, row = ten_members(weight, bandwidth, count) if weight else ten_members()
    title = "coverage {coverage:.0%},  CRPS {CRPS:.2f},  training RMSE {training RMSE:.3f}"
    drawing, ax = panels()
    draw_functions(ax, functions, x, y, "repulsion", title=title.format_map(row))
    ax.plot(GRID, reference(GRID)[0], color=GREY, label="reference")
    ax.legend(loc="lower left", labelspacing=0.1)
    return drawing


Explorer(
    with_settings,
    {"weight λ": [0, 3e-3, 0.1, 3], "bandwidth σ": [0.01, 0.1, 0.3], "points": [2, 20]},
    "Ten repelled functions after 1,500 steps, with their band and scores.",
    start=[3e-3, 0.1, 20],
)

# %% tags=["remove-input", "nbval-ignore-output"]
unpushed, gentle, forceful = (
    ten_members(*settings)[1]["training RMSE"] for settings in [(), (3e-3, 0.3, 20), (3, 0.3, 20)]
)
say(f"""
    A large weight overpowers the data. With twenty points and σ = 0.3, the training RMSE is
    {unpushed:.3f} at λ = 0, {gentle:.3f} at the paper's 0.003, and {forceful:.3f} at 3.
""")

# %% [markdown]
# ## Verdict

# %% tags=["remove-input", "nbval-ignore-output"]
from benchmarks.claims.evidence import judged, on_fresh_seeds

ours, bootstrap, wide = results["repulsion"], results["bootstrap"], results["wide anchoring"]
dropout = [row["coverage"] for name, row in results.items() if "dropout" in name]
c1 = verdict(
    **judged("C1", results),
    ours=f"coverage {ours['coverage']:.0%}, training RMSE {ours['training RMSE']:.3f}",
)
c2 = verdict(
    **judged("C2", results),
    ours=f"""dropout covers {min(dropout):.0%} to {max(dropout):.0%}, anchoring
        {results["anchoring"]["coverage"]:.0%}; the bootstrap's training RMSE is
        {bootstrap["training RMSE"] / ours["training RMSE"]:.1f} times repulsion's""",
)
fresh = on_fresh_seeds("02_comparison")
wide_wins = sum(each["wide anchoring"]["CRPS"] < each["repulsion"]["CRPS"] for each in fresh)
say(f"""
    Unlike in the paper, our bootstrap is about as narrow as dropout away from the data.

    The repelled band is wide: its standard deviation averages {ours["sd unseen"]:.2f} on the unseen
    half, for a curve that spans about 2. That costs it in CRPS, where it scores {ours["CRPS"]:.2f}
    and wide anchoring {wide["CRPS"]:.2f}. Wide anchoring scores better on {wide_wins} of
    {len(fresh)} other draws of the data. [A fair fight](07_fair_fight.ipynb) tunes every method,
    and tries other curves.
""")

# %% tags=["hide-input"]
with checks():
    assert (c1, c2) == ("replicated", "replicated")
    covering = {name for name, row in results.items() if row["coverage"] >= 0.9}
    assert covering == {"repulsion", "wide anchoring"}
    assert bootstrap["sd unseen"] < 1.5 * results["dropout 0.5"]["sd unseen"]
    assert wide["CRPS"] < ours["CRPS"] < results["plain ensemble"]["CRPS"]
    assert min(ours["sd unseen"], shared["sd unseen"]) > 2 * results["plain ensemble"]["sd unseen"]
    assert results["dropout 0.2, weights"]["training RMSE"] > 0.15
    assert forceful > 5 * max(unpushed, gentle)
    assert ten_members(3e-3, 0.01, 20)[1]["sd unseen"] < ten_members(3e-3, 0.3, 20)[1]["sd unseen"]

# %% [markdown]
# ## What we had to choose
#
# - The paper says both 20 and 50 functions. We use 50, and train each for 5,000 full-batch steps,
#   where it has 10,000 epochs. [The gaps](06_gaps.ipynb) checks what that changes.
# - The paper does not give the ten inputs, the strength of anchoring, or a formula for scaling the
#   curve to $[-1, 1]$. We take them from [the code of the authors'
#   follow-up](../book/bibliography.md), whose scaled curve peaks a little below 1.
#   Like that code, `MeanAnchored` averages the pull over each tensor, where `Anchored` sums it.
# - Each member draws its repulsive points and its $\sigma$ once. All share one reference.
#
# ## Something to try
#
# Change the data or the settings in this cell. It retrains in a second or two. The defaults suit
# inputs and targets of order 1.

# %% tags=["nbval-ignore-output"]
import matplotlib.pyplot as plt

from repulsive import plots

my_x = np.array([-0.45, -0.4, -0.3, -0.25, 0.25, 0.3, 0.4, 0.45])  # a gap in the middle
my_y = np.sin(6 * my_x)

my_reference = fit(lambda: mlp(1, 1), my_x, my_y, members=1)
push = Repulsive(my_reference, NearData(my_x.std()), n_points=20, weight=3e-3, bandwidth=0.1)
mine = fit(lambda: mlp(1, 1), my_x, my_y, push, members=20, seed=1)

around = np.linspace(my_x.min() - my_x.std() / 2, my_x.max() + my_x.std() / 2, 200)
plots.band(around, mine(around), color="C1").plot(my_x, my_y, "ko")
plt.show()
