# %% [markdown]
# # The bandwidth, and the cost
#
# The push ends a few $\sigma$ from the reference, so $\sigma$ sets how far a member goes. To get
# near and far ones, each member draws its own. From which distribution?
#
# **C3** (appendix B): a log-uniform $\sigma$ spreads the predictions gradually, while a uniform one
# throws most of them outside $[-1, 2]$. The test has one repulsive point, at $x = 0.55$, and reads
# 500 functions at $x = 1$.
#
# ## Two distributions of σ
#
# The paper puts this experiment's data in $[-0.5, 0]$. Yet 0.55, 1 and $[-1, 2]$ make more sense if
# the data lies in $[0, 0.5]$ and the curve is not rescaled, as in its reinforcement learning task.
# We run both readings, and judge the claim on the literal one.

# %% tags=["parameters"]
SEED, STEPS, MEMBERS = 0, 5000, 500

# %% tags=["experiment"]
from repulsive import FromPool, LogUniform, Repulsive, Uniform, bimodal_reward, fit, mlp
from repulsive.paper import ten_points

x, y = ten_points(2020 + SEED)
readings = {"literal": (x, y), "shifted": (x + 0.5, bimodal_reward(x + 0.5))}
sigmas = {"log-uniform": LogUniform(1e-3, 10**-0.5), "uniform": Uniform(1e-3, 10**-0.5)}
make = lambda: mlp(1, 1)
references = {r: fit(make, *readings[r], members=1, steps=STEPS, seed=2 * SEED) for r in readings}


def train(reading, sigma, members=MEMBERS):
    method = Repulsive(references[reading], FromPool([0.55]), n_points=1, bandwidth=sigma)
    return fit(make, *readings[reading], method, members=members, steps=STEPS, seed=2 * SEED + 1)


ensembles = {(r, name): train(r, sigmas[name]) for r in readings for name in sigmas}

# %% tags=["experiment", "hide-input"]
from benchmarks.claims import measures

results = {
    f"{reading}, {name}": measures.of_ends(ensemble, references[reading])
    for (reading, name), ensemble in ensembles.items()
}

# %% tags=["hide-input", "nbval-ignore-output"]
import numpy as np

from support.intervals import share
from support.page import checks, figure, say, table, verdict
from support.style import GREY, INK, RED, panels

ends = {key: ensemble([1.0]).numpy().ravel() for key, ensemble in ensembles.items()}


def histograms(reading):
    data, grid = readings[reading], np.linspace(readings[reading][0].min() - 0.05, 1, 120)
    every_end = np.concatenate([ends[reading, name] for name in sigmas])
    bins = np.linspace(every_end.min(), every_end.max(), 60)
    drawing, axes = panels(1, 4, sharey=True, width_ratios=[3, 1.2, 3, 1.2])
    for name, (curves, counts) in zip(sigmas, axes.reshape(2, 2), strict=True):
        curves.plot(grid, ensembles[reading, name](grid)[..., 0].T, color=RED, lw=0.4, alpha=0.12)
        curves.plot(grid, references[reading](grid)[0], "--", color=INK, linewidth=1.3)
        curves.plot(*data, "o", color=INK, markersize=2.5)
        curves.axvline(0.55, color=GREY, linewidth=1, linestyle=":")
        curves.set(title=f"{name} σ", xlabel="$x$", xticks=[0, 0.5, 1])
        counts.axhspan(-1, 2, color="0.9")
        counts.hist(ends[reading, name], bins, orientation="horizontal", color=RED)
        counts.set(xlabel="count", title="$f(1)$")
    axes[3].sharex(axes[1])
    return drawing


figure(
    histograms("shifted"),
    "sigma-shifted",
    f"""The paper's Figure 4, with the data shifted to [0, 0.5]. Each half has {MEMBERS} functions,
    the reference (dashed), the repulsive point (dotted), and a histogram of them all at $x = 1$.
    The grey strip is the paper's range.""",
    """With a log-uniform bandwidth, the histogram has one peak at the reference. With a uniform
    one, it is flat, and reaches far outside the grey strip.""",
)

# %% [markdown]
# Compare the two histograms. Log-uniform draws are mostly tiny, so many members stay near the
# reference and a few go far. Uniform draws are mostly large, and throw the members far to both
# sides. That is what the paper describes. Its literal reading looks different:

# %% tags=["hide-input", "nbval-ignore-output"]
figure(
    histograms("literal"),
    "sigma-literal",
    "The paper's Figure 4 in its literal reading, with the data on [−0.5, 0].",
    "The reference ends below the grey strip, and most functions end inside it.",
)
rows = {
    f"{reading}, {name}": {
        "outside [−1, 2] (95% interval)": share((values < -1) | (values > 2)),
        "reference at 1": results[f"{reading}, {name}"]["reference"],
        "median distance from it": results[f"{reading}, {name}"]["distance"],
    }
    for (reading, name), values in ends.items()
}
table(rows, "reading, σ")

# %% [markdown]
# In both readings a uniform $\sigma$ pushes further. But in the literal one the reference ends
# below the paper's range, and nearly all members leave it upwards. The stronger push then carries
# them *into* the range, so the paper's comparison comes out reversed.
#
# ## What does repulsion cost?
#
# **C8** (appendix A): with 100 data points and 100 repulsive points, 500 epochs take 100 s instead
# of 85 s, or 18% more. Section 2 describes the extra work: evaluate both networks at the repulsive
# points, and backpropagate a second time. That is the loop of [the first chapter](01_idea.ipynb),
# and we judge the claim on it. Beside it we time a loop that merges the two passes, and `fit`.

# %% tags=["experiment"]
import copy

import torch

from repulsive import NearData
from repulsive.paper import truth

torch.manual_seed(SEED)
inputs = -torch.rand(100, 1) / 2
targets = torch.tensor(truth(inputs)).float()
points = inputs + 0.3 * torch.randn(100, 1)
g = copy.deepcopy(references["literal"].member(0)).requires_grad_(False)
error = torch.nn.functional.mse_loss
penalty = lambda gap: 3e-3 * torch.exp(-(gap**2) / (2 * 0.1**2)).mean()


def descend(loss):
    f = make()
    optimiser = torch.optim.Adam(f.parameters())
    for _ in range(500):
        optimiser.zero_grad()
        loss(f).backward()
        optimiser.step()


def two_passes(repel, rows=100):
    x, y, at = inputs[:rows], targets[:rows], points[:rows]
    descend(lambda f: error(f(x), y) + penalty(f(at) - g(at)) if repel else error(f(x), y))


def one_pass(repel):
    both, avoided = torch.cat([inputs, points]), g(points)  # The reference is evaluated only once.
    loss = lambda outputs: error(outputs[:100], targets) + penalty(outputs[100:] - avoided)
    descend(lambda f: loss(f(both)) if repel else error(f(inputs), targets))


def library(repel):
    method = Repulsive(g, NearData(0.3), n_points=100, bandwidth=0.1) if repel else None
    fit(make, inputs, targets, method, members=1, steps=500)


loops = {
    "two passes": two_passes,
    "two passes, one row a step": lambda repel: two_passes(repel, rows=1),
    "one pass": one_pass,
    "fit": library,
}

# %% tags=["experiment", "hide-input"]
results |= {name: measures.of_cost(loop) for name, loop in loops.items()}

# %% tags=["remove-input", "nbval-ignore-output"]
rows = {
    name: {
        "plain (ms)": f"{1000 * results[name]['seconds']:.0f}",
        "extra time": f"{results[name]['extra']:.0%}",
        "quartiles": "{:.0%} to {:.0%}".format(*results[name]["quartiles"]),
    }
    for name in loops
}
table(rows, f"median of {measures.PAIRS_TIMED} pairs")

# %% [markdown]
# ## Verdict

# %% tags=["remove-input", "nbval-ignore-output"]
from benchmarks.claims.evidence import judged, on_fresh_seeds

c3 = verdict(
    **judged("C3", results),
    ours="; ".join(
        f"""{reading}: {results[f"{reading}, uniform"]["outside"]:.0%} outside for uniform,
            {results[f"{reading}, log-uniform"]["outside"]:.0%} for log-uniform"""
        for reading in readings
    ),
)
verdict(
    **judged("C8", results),
    ours=f"""{results["two passes"]["extra"]:.0%} as the paper describes it;
        {results["one pass"]["extra"]:.0%} with both terms in one pass""",
)


def uniform_goes_further(results):
    distance = lambda reading, name: results[f"{reading}, {name}"]["distance"]
    return all(distance(r, "uniform") > distance(r, "log-uniform") for r in readings)


further = list(map(uniform_goes_further, on_fresh_seeds("03_bandwidth")))
say(f"""
    The idea behind C3 is firmer than its numbers: a uniform σ takes the median member further from
    the reference, in both readings, on {sum(further)} of {len(further)} other draws of the data.
""")

# %% tags=["hide-input"]
with checks():
    assert c3 == "partly"
    assert uniform_goes_further(results)
    assert sum(further) >= 9
    assert results["literal, uniform"]["outside"] < results["literal, log-uniform"]["outside"] < 0.5
    assert results["literal, uniform"]["reference"] < -1
    assert np.mean(ends["literal", "uniform"] > results["literal, uniform"]["reference"]) > 0.9
    assert results["two passes"]["extra"] > 0.1

# %% [markdown]
# ## What we had to choose
#
# - The coordinates, as above. We keep $\lambda = 0.003$ and 5,000 steps from the 1D experiment.
# - The paper gives no batch size for its timing. We use all rows. Its 85 s suggest one row a step,
#   so we time 500 such steps too, each with one repulsive point.
# - The timings count processor time on one thread, and leave out training the reference, which is
#   paid once for all members. They depend on the machine and on the version of PyTorch.
#
# ## Something to try
#
# Give every member the same $\sigma$, in a new cell. Do any end near the reference?
#
# ```python
# from repulsive import plots
#
# grid = torch.linspace(0, 1, 100)
# plots.band(grid, train("shifted", sigma=0.1, members=50)(grid), samples=50)
# ```
