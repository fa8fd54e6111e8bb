# %% [markdown]
# # A fair fight in one dimension
#
# The paper shows one draw of one curve, against barely tuned rivals. Does repulsion still win
# on many draws, when every rival gets its best shot?
#
# We use four curves: the paper's, a wave, a roof with a *kink*, and a cubic. Each draw has 20 noisy
# points, and leaves either the right half (an *edge*) or the middle (a *gap*) unseen. With 20 draws
# of each, that makes 160 tasks. The score is the CRPS on the unseen stretch.
#
# - Every neural method has the same 16 networks (half ReLU, half SiLU) and the same training. The
#   *deep ensemble* is the usual name for our plain one.
# - Each rival has one setting tuned over four values, on other draws. The neural ones are also told
#   the true noise.
# - Two rivals are new since [the comparison](02_comparison.ipynb). A *randomized prior* adds a
#   frozen random network to each member ([Osband and others, 2018](../book/bibliography.md)). The
#   *GP* is scikit-learn's exact Gaussian process, which gives a mean and a band by formula, from an
#   assumed smoothness (a Matérn kernel).
# - The *default* is `RepulsiveRegressor()` as it ships, with nothing tuned or told.
#   [The next chapter](08_real_tables.ipynb) explains its recipe, which has no repulsion.
#   *Repelled* adds that, with `repulsion=1`.
#
# ## One task
#
# Here is the first draw of the paper's curve.

# %% tags=["hide-input", "nbval-ignore-output"]
import numpy as np

from benchmarks import curves, study
from support.intervals import above_zero, assert_alike, forest, plus_minus
from support.page import checks, figure, listed, say, stored, table
from support.style import INK, colour, panels

results = study.load("curves")
chosen = results.attrs["settings"]["chosen"]
x, y, *_ = curves.draw("bimodal", "edge", 0)
grid = np.linspace(-0.5, 0.5, 150)
truth, held, highest = curves.FUNCTIONS["bimodal"](grid), {}, {}
drawing, axes = panels(2, 2, height=4.4, sharex=True, sharey=True)
for ax, name in zip(axes.flat, ["deep ensemble", "wide anchoring", "GP", "default"], strict=True):
    ((mean, spread, noise),) = curves.bands(
        name, chosen[name]["knob"], x[None], y[None], grid[None], [0]
    )
    half = 1.96 * np.hypot(spread, noise)
    held[name], highest[name] = np.mean((abs(truth - mean) <= half)[grid > 0]), mean[grid > 0].max()
    ax.fill_between(grid, mean - half, mean + half, color=colour(name), alpha=0.2, linewidth=0)
    ax.plot(grid, mean, color=colour(name))
    ax.plot(grid, truth, ":", x, y, ".", color=INK)
    ax.set(title=name, ylim=(-3, 2), xlabel="$x$", xticks=[-0.4, 0, 0.4])
    ax.label_outer()
figure(
    drawing,
    "fight-example",
    "Means and 95% intervals on one of the 160 tasks. The dotted line is the truth.",
    "Four bands around a two-peaked curve. No mean follows the second peak.",
)
say(f"""
    No mean foresees the peak, so the contest is mostly about the band. The share of the unseen half
    that it holds here is {listed(f"{share:.0%} for {name}" for name, share in held.items())}.
""")

# %% [markdown]
# ## All 160 tasks
#
# A cheap trick helps any band that is too narrow: multiply its spread by a constant. So each rival
# also appears *widened*, with that constant and its setting tuned together.


# %% tags=["hide-input", "nbval-ignore-output"]
def scores(method, widened=False):
    """One row for each layout, function and seed."""
    choice = chosen[method]
    knob = choice["knob_if_widened" if widened else "knob"]
    place = curves.WIDENINGS.index(choice["widening"] if widened else 1)
    rows = results[(results.method == method) & (results.knob == knob)]
    rows = rows.set_index(["layout", "function", "seed"]).sort_index()
    return rows[["crps", "coverage"]].map(lambda values: values[place])


order = sorted(chosen, key=lambda method: scores(method).crps.mean())
rivals = [name for name in order if name in curves.KNOBS]
default = scores("default")
excess = lambda name, widened=False: scores(name, widened).crps - default.crps
drawing, axes = panels(1, 2, height=3.6, sharey=True)
for ax, layout in zip(axes, curves.LAYOUTS, strict=True):
    ax.axvline(0, color=colour("default"), linewidth=1.2)
    for widened in False, True:
        groups = {name: excess(name, widened)[layout] for name in rivals}
        forest(ax, groups, 0.3 * widened - 0.15, markerfacecolor="white" if widened else None)
    ax.set_title(f"{layout}s")
drawing.supxlabel("CRPS minus the default's", fontsize="medium")
figure(
    drawing,
    "fight",
    """Each rival against the default, paired by task, with 95% intervals. Left of the line, the
    rival is better. Hollow marks are widened. The two panels have different scales.""",
    "Scores of eight rivals, at edges and in gaps. The ranking differs between the two.",
)
rows = {
    name: {
        "CRPS": f"{scores(name).crps.mean():.3f}",
        **{f"{layout}s": f"{scores(name).crps[layout].mean():.3f}" for layout in curves.LAYOUTS},
        "coverage": f"{scores(name).coverage.mean():.0%}",
    }
    | {
        "CRPS, widened": f"{scores(name, True).crps.mean():.3f}" if name in rivals else None,
        "coverage, widened": f"{scores(name, True).coverage.mean():.0%}"
        if name in rivals
        else None,
    }
    for name in order
}
table(rows, "method")
stored(results, "curves")

# %% [markdown]
# ## Verdict
#
# *Clearly* means that the 95% interval of the paired difference leaves out zero. These rivals are
# not widened.

# %% tags=["remove-input", "nbval-ignore-output"]
parts = {"At edges": "edge", "In gaps": "gap", "Over all tasks": slice(None)}
winners, lines = {}, []
for title, part in parts.items():
    winners[title] = [name for name in rivals if above_zero(-excess(name)[part])]
    losers = [name for name in rivals if above_zero(excess(name)[part])]
    lines.append(
        f"- **{title}.** Clearly better than the default: {listed(winners[title])}. "
        f"Clearly worse: {listed(losers)}."
    )
say("\n".join(lines))

repelled = scores("default, repelled")
covering = [name for name in ["default", *rivals] if scores(name).coverage.mean() >= 0.9]
against_gp = -excess("GP").groupby(level=[0, 1]).mean()
say(f"""
    The mean over all tasks is mostly that of the edges, where errors are
    {default.crps["edge"].mean() / default.crps["gap"].mean():.0f} times as large. These methods
    cover 90% without widening: {listed(covering)}. The default's largest loss to the GP is at the
    {against_gp.idxmax()[0]} of the {against_gp.idxmax()[1]} curve ({against_gp.max():.2f}). Of the
    eight pairs of curve and layout, it scores better than the GP on {(against_gp < 0).sum()}.

    Repulsion takes the default's coverage from {default.coverage.mean():.0%} to
    {repelled.coverage.mean():.0%}, and changes its CRPS by
    {plus_minus(repelled.crps - default.crps, "+.3f")}.
""")

# %% [markdown]
# This build reruns a slice of the study, and checks it against the stored results.

# %% tags=["hide-input"]
with checks():
    tasks = [["bimodal", "edge", seed] for seed in range(5)]
    for name in "default", "repulsion", "GP":
        live = curves.contest(name, chosen[name]["knob"], tasks)
        expected = scores(name).crps["edge", "bimodal"].iloc[: len(tasks)]
        assert_alike([row["crps"][0] for row in live], expected, slack=0.02)
    assert max(highest.values()) < truth[grid > 0].max() - 0.3

    # What the advice below rests on.
    crps = {name: scores(name).crps for name in rivals}
    assert chosen["GP"]["knob"] == min(curves.KNOBS["GP"])
    assert min(rivals, key=lambda name: crps[name]["edge"].mean()) == "GP"
    assert above_zero(crps["GP"]["edge"] - scores("GP", True).crps["edge"])
    assert sum(above_zero(crps["GP"]["gap"] - crps[name]["gap"]) for name in rivals[1:]) >= 5
    assert set(rivals[:3]) == {"GP", "wide anchoring", "randomized prior"}
    assert scores("deep ensemble").coverage["edge"].mean() < 0.6 < 0.9 < default.coverage.mean()

# %% [markdown]
# ## Advice
#
# - To extrapolate from one input and few rows, fit a GP, and widen its band. Its best smoothness
#   here was the roughest, which suits edges. In gaps, most networks score better.
# - If you need networks, do not trust a plain ensemble's band beyond the data. Of the rivals, wide
#   anchoring and randomized priors score best, if you can tune them. The default covers the truth
#   with no tuning.
# - Repulsion widens a band. It cannot tell which way the curve will turn.
