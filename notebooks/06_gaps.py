# %% [markdown]
# # What the paper leaves open
#
# Each chapter gave its verdicts on one seed, and on our reading of the paper. Would another seed or
# another reading change them?
#
# ## Ten fresh seeds
#
# A stored study runs the chapters' own code again on ten other seeds, and judges it by the same
# criteria. For C1, C2, C3 and C8, each seed also draws new data.

# %% tags=["hide-input", "nbval-ignore-output"]
import numpy as np

from benchmarks import choices, study
from benchmarks.claims.criteria import CLAIMS, GREEDY, WORDS
from benchmarks.claims.evidence import changed_verdicts, fresh_verdicts, on_fresh_seeds, tally
from benchmarks.claims.reruns import SEEDS, SIZES
from repulsive.paper import TABLE_1
from support.intervals import above_zero, plus_minus, share
from support.page import checks, figure, say, stored, table
from support.style import GREEN, ORANGE, RED, panels

fresh = {label: fresh_verdicts(label) for label in CLAIMS}
topics = ["cover", "rivals", "bandwidth", "rooms", "pixels", "success", "return", "cost"]
marks = [(GREEN, "o", "full"), (ORANGE, "o", "left"), (RED, "X", "full")]
drawing, ax = panels(height=3.5)
for word, (shade, marker, fill) in zip(WORDS, marks, strict=True):
    rows, columns = np.nonzero(np.array(list(fresh.values())) == word)
    style = {"color": shade, "fillstyle": fill, "markersize": 12, "label": word}
    ax.plot(np.array(SEEDS)[columns], rows, marker, **style)
ax.set_yticks(range(len(fresh)), map(", ".join, zip(fresh, topics, strict=True)))
ax.set(xticks=SEEDS, xlabel="seed", ylim=(len(fresh) - 0.4, -0.6))
drawing.legend(loc="outside upper center", ncols=3)
figure(
    drawing,
    "seeds",
    f"""Each claim's verdict on each seed. To save time, the study draws
    {SIZES["03_bandwidth"]["MEMBERS"]} functions for C3, and {SIZES["04_four_rooms"]["MEMBERS"]} for
    C4 and C5.""",
    "; ".join(f"{label}: {tally(words)}" for label, words in fresh.items()),
)
stored(study.load("claims"), "claims")

# %% [markdown]
# One seed of the exploration table has only 38 runs, which makes its tests weak. Here are the runs
# of all ten together, with 95% intervals.

# %% tags=["remove-input", "nbval-ignore-output"]
tables = on_fresh_seeds("05_exploration")
pooled = {
    name: {k: np.concatenate([each[name][k] for each in tables]) for k in ("success", "return")}
    for name in TABLE_1
}
lead = {name: pooled["repulsion"]["return"] - runs["return"] for name, runs in pooled.items()}
rows = {
    name: {
        "success": share(runs["success"]),
        "paper's": f"{TABLE_1[name][0] / 38:.0%}",
        "return": plus_minus(runs["return"]),
        "repulsion's lead": plus_minus(lead[name], "+.2f") if name != "repulsion" else None,
    }
    for name, runs in pooled.items()
}
table(rows, "agent")

# %% [markdown]
# ## The gaps
#
# We found no code for the paper, and it omits some settings. We arrived at some choices by looking
# for what matches it, and took others from [the authors' follow-up](../book/bibliography.md).
#
# | Gap | Our choice | Also tried |
# |---|---|---|
# | Error: Euclidean distance or mean square | Mean square, as in the follow-up | – |
# | $\mathcal{N}(0, 0.3)$: variance or deviation | Standard deviation, as in the follow-up | Variance |
# | 20 or 50 functions | 50 | 20, in four rooms |
# | 10,000 epochs, no batch size | 5,000 full-batch steps, as in the follow-up | 10,000 steps |
# | The ten inputs, and the curve's scaling | The follow-up's | Ten other draws, and [other curves](07_fair_fight.ipynb) |
# | Dropout's fixed mask | On weights, as appendix A states | [On units](02_comparison.ipynb#Two-second-looks-at-the-rivals), as `FixedDropout` does. C2 must hold for both |
# | Anchoring's prior | The follow-up's, which is narrow | [A broad one](02_comparison.ipynb#Two-second-looks-at-the-rivals) |
# | Points and $\sigma$: drawn once or often | Once for each member | [Shared points](02_comparison.ipynb#When-all-members-share-their-repulsive-points) |
# | Figure 4's coordinates | As stated | [Shifted](03_bandwidth.ipynb) |
# | The timed loop, and its batch size | Two passes, as stated; all rows | [One pass; one row](03_bandwidth.ipynb) |
# | The maze (our copy has no figures) | The classic one; the 43 nearest cells | – |
# | The CNN's padding, input scaling and batch size | 1; by colour channel; two frames | Full batches |
# | Whether repulsive frames may be visited ones | They may, as stated | [Unvisited only](04_four_rooms.ipynb) |
# | Episode length, and the ends of the line | Ten steps; moves stop there | – |
# | The agent's inputs, rows and training | Standardised; distinct; 300 steps | Below |
# | The meaning of ε, and the baselines' networks | The greedy share; fresh each episode | Below |
#
# These are the verdicts under the alternatives. Those that need training of their own ran on the
# chapter's seed alone.

# %% tags=["remove-input", "nbval-ignore-output"]
rows = {}
for label, claim in CLAIMS.items():
    for reading in claim.readings:
        rows[f"**{label}**, {reading}"] = {"verdict": tally(fresh_verdicts(label, reading))}
    if claim.chapter != "05_exploration":
        for change, word in changed_verdicts(label).items():
            rows[f"**{label}**, {change}"] = {"verdict": word}
table(rows, "claim and choice")

# %% [markdown]
# ## The agent's unstated choices
#
# Each row changes one choice from [the chapter](05_exploration.ipynb), for the repulsive agent and
# for its plain control. Cells give successes out of 38 runs and the return, with 95% intervals.

# %% tags=["remove-input", "nbval-ignore-output"]
runs = study.load("choices")
varied, greedy = runs[runs.reading.isna()], runs[runs.reading.notna()]
outcome = lambda rows: f"{share(rows.success)}, {plus_minus(rows['return'])}"
rows = {
    choice: {"repulsion": outcome(own[own.repel]), "plain": outcome(own[~own.repel])}
    for choice, own in varied.groupby("choice", sort=False)
}
table(rows, "choice")
wins = varied.groupby(["choice", "repel"]).success.sum().unstack()
say(f"""
    Repulsion succeeds more often than its control in {(wins[True] > wins[False]).sum()} of these
    {len(wins)} settings. It does worst with {wins[True].idxmin()}, and best with
    {wins[True].idxmax()}.
""")

# %% [markdown]
# ## Can any reading of ε give the paper's baselines?
#
# The value may be the chance of the greedy action, the chance of a random one, or a factor by which
# that chance decays each episode. The baselines may also have kept one network and trained it
# further, which removes the luck of a fresh start. The last columns judge C6 and C7 against each
# row's baselines.

# %% tags=["remove-input", "nbval-ignore-output"]
readings = choices.readings()
cell = lambda runs: f"{sum(runs['success'])}/38, {plus_minus(runs['return'])}"
rows = {
    name: {f"ε = {agent.split()[1]}": cell(results[agent]) for agent in GREEDY}
    | {label: CLAIMS[label].word(results) for label in ("C6", "C7")}
    for name, results in readings.items()
}
paper = {f"ε = {agent.split()[1]}": "{}/38, {}".format(*TABLE_1[agent]) for agent in GREEDY}
table(rows | {"**the paper**": paper}, "reading")
baselines = greedy.groupby(["fresh", "reading", "value"])
best, successes = baselines["return"].mean(), baselines.success.sum()
ours = np.mean(readings[choices.OUR_READING]["repulsion"]["return"])
by_luck = choices.chance_of_a_lucky_start()
say(f"""
    The fewest successes under any reading are {successes.min()} of 38, against the paper's 10 to
    12. So none reproduces its baselines, though keeping one network moves towards them. The first,
    random episode alone reaches the best position in {by_luck:.0%} of runs, which is about what
    the paper's baselines score. They may hardly have explored after it.

    The best return under any reading is {best.max():.2f} ({best.idxmax()[1]}, ε =
    {best.idxmax()[2]}), against {ours:.2f} for repulsion. So both verdicts depend on the baselines:
    C6 fares better against some, and C7 worse against others.
""")
stored(runs, "choices")

# %% tags=["hide-input"]
with checks():
    assert set(varied.choice) == set(choices.CHOICES)
    assert successes.min() > 16
    assert successes[False].mean() < successes[True].mean()
    assert abs(by_luck - 10 / 38) < 0.02
    assert "partly" in changed_verdicts("C6").values()
    assert "partly" in changed_verdicts("C7").values()

    # What the conclusions rest on.
    assert set(fresh["C1"]) == set(fresh["C2"]) == {"replicated"}
    assert fresh["C7"].count("replicated") >= 8
    assert set(fresh["C6"]) == {"partly", "not replicated"}
    assert set(fresh["C4"]) == set(fresh["C8"]) == {"partly"}
    assert fresh_verdicts("C2", "a broad prior for anchoring").count("partly") >= 3
    assert all(above_zero(lead[name]) for name in GREEDY)
    assert pooled["ε-greedy 0.5"]["success"].all()
