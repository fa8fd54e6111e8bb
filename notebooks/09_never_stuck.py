# %% [markdown]
# # Exploration that seldom gets stuck
#
# The paper's agent escapes only when a draw happens to be large, upwards, and in the right place.
# A push may as well go down, and most bandwidths are tiny. Can we keep the idea and drop the luck?
#
# ## Optimistic repulsion
#
# Write the repelled network as $g + h$, where $g$ is a plain network of the reward. Then
# [Equation 1](01_idea.ipynb#The-loss) asks $h$ to be 0 at the data, and away from 0 elsewhere. Its
# sign is arbitrary, so we take the hopeful one, and plan on
#
# $$
# g + |h|
# $$
#
# There are three details. The bandwidth is half the range of the rewards seen, so units do not
# matter. The weight $\lambda$ falls as rows accumulate, so the agent settles. And $h$ starts with a
# layer of random sine waves, so it can rise in narrow gaps. This is what `explore` runs when
# observations are one or two real numbers (a Gymnasium *Box*), as on the paper's line.

# %% tags=["nbval-ignore-output"]
from repulsive import explore
from repulsive.paper import has_succeeded, line

rollouts = explore(line, episodes=6, runs=12)
print("runs that have succeeded, by episode:", has_succeeded(rollouts).sum(0))

# %% [markdown]
# ## The contest
#
# Our agent and R-max run with the library's defaults throughout. In four rooms and Deep Sea, every
# neural agent is handed a network that suits the task, and trains it with those defaults too.
#
# All neural agents share one planner, one model of the moves and one training budget, and differ in
# how they draw the reward. Each rival has one setting tuned over four values, on other tasks and
# seeds (in four rooms, with shorter training). The line takes its settings from the 1D landscapes.
#
# - *Plain* trains a fresh network each episode, and *epsilon-greedy* adds random moves to that.
# - *Repulsion* is the paper's loss in this agent, with rescaled rewards and a tuned bandwidth.
# - *Optimistic prior* plans on $g + |h|$, with a randomized prior in place of repulsion.
# - *Tabular PSRL* is posterior sampling with a table and no network.
# - *R-max* assumes that anything untried is best.
#
# | Task | What makes it hard | What agents are given |
# |---|---|---|
# | The line | The paper's valley | The bounds of the observations |
# | Landscapes, 1D and 2D | Three random peaks: a decoy near the start, the highest far away | The same |
# | Four rooms | A decoy of 0.5 in the first room, and 1.0 in the far one | The 104 legal frames, in no useful order. Rewards come from the CNN, and moves are counted |
# | [Deep Sea](../book/bibliography.md) | In an $N \times N$ grid, one path in $2^N$ pays, and each step on it costs a little | The number of states. Moves are counted |
#
# Where moves are *counted*, the agent remembers where each one led, with no network. It cannot know
# that they are certain, so for the first quarter of the episodes it tries known moves again.
# *Regret* is the best possible return minus the agent's, summed over episodes and not discounted.

# %% tags=["hide-input", "nbval-ignore-output"]
import numpy as np
import pandas as pd

from benchmarks import exploration, study
from benchmarks.exploration import CONTESTS, COUNTED, OURS
from repulsive import plots
from support.intervals import above_zero, assert_alike, forest, plus_minus
from support.page import checks, figure, listed, say, stored, table
from support.style import colour, panels

results = study.load("exploration")
results["regret"] = results.best * results.episodes - results.returns.map(sum)
runs = {key: rows.set_index("run") for key, rows in results.groupby(["task", "agent"])}
everyone = [OURS, *exploration.KNOBS, "R-max"]
rivals = lambda task: [agent for agent in everyone[1:] if (task, agent) in runs]


def regret_so_far(task, agent):
    rows = runs[task, agent]
    return (rows.best.to_numpy()[:, None] - np.stack(rows.returns)).cumsum(1)


shown = ["landscape 1D", "landscape 2D", "four rooms", "deep sea 20"]
drawing, axes = panels(2, 2, height=6)
dashes = {"optimistic prior": "--", "R-max": "--", "tabular PSRL": ":", "epsilon-greedy": "-."}
for ax, task in zip(axes.flat, shown, strict=True):
    bold = {"color": colour(OURS), "linewidth": 2.6, "zorder": 5, "label": OURS}
    plots.learning_curve(regret_so_far(task, OURS), ax=ax, **bold)
    for agent in rivals(task):
        mean = regret_so_far(task, agent).mean(0)
        style = {"color": colour(agent), "linestyle": dashes.get(agent, "-"), "label": agent}
        ax.plot(range(1, len(mean) + 1), mean, linewidth=1.3, **style)
    ax.set(title=task, ylabel="regret so far", ylim=(0, None))
drawing.legend(*ax.get_legend_handles_labels(), loc="outside lower center", ncols=3)
figure(
    drawing,
    "regret",
    "Mean regret as episodes pass. The band is our agent's 95% interval over runs.",
    """Four plots of cumulative regret. The curve of optimistic repulsion flattens in each, while
    those of several rivals keep rising.""",
)

# %% [markdown]
# A curve that flattens belongs to an agent that has found the best reward and stays there. One that
# keeps rising is stuck, or still wandering.
#
# ## Who wins where

# %% tags=["hide-input", "nbval-ignore-output"]
excess = lambda task, agent: runs[task, agent].regret - runs[task, OURS].regret
groups = [[task for task in CONTESTS if (task in COUNTED) == counted] for counted in (False, True)]
drawing, axes = panels(2, 3, height=5.2, sharey="row")
for ax, task in zip(axes.flat, np.ravel(groups), strict=True):
    ax.axvline(0, color=colour(OURS), linewidth=1.2)
    forest(ax, {agent: excess(task, agent) for agent in rivals(task)}, markersize=5)
    ax.set_title(task)
drawing.supxlabel("regret minus our agent's", fontsize="medium")
figure(
    drawing,
    "contest",
    """Each rival against optimistic repulsion, paired by run, with 95% intervals. Left of the line,
    the rival is better.""",
    "Six panels of differences in regret. Most lie to the right of zero, and a few just to the left.",
)

# %% [markdown]
# The table gives the mean regret, with the lowest in bold. Brackets count the runs that never found
# the best state.


# %% tags=["remove-input", "nbval-ignore-output"]
def outcome(task, agent):
    regret, stuck = runs[task, agent].regret.mean(), runs[task, agent].found.isna().sum()
    lowest = min(runs[task, name].regret.mean() for name in [OURS, *rivals(task)])
    text = f"**{regret:.0f}**" if regret == lowest else f"{regret:.0f}"
    return f"{text} ({stuck})" if stuck else text


rows = {
    agent: {task: outcome(task, agent) for task in CONTESTS if (task, agent) in runs}
    for agent in everyone
}
rows["*runs × episodes*"] = {task: "{} × {}".format(*CONTESTS[task]) for task in CONTESTS}
table(pd.DataFrame(rows).T.reindex(columns=list(CONTESTS)), "agent")
stored(results, "exploration")

# %% [markdown]
# ## Verdict

# %% tags=["remove-input", "nbval-ignore-output"]
from benchmarks.claims.evidence import on_fresh_seeds

winners = {
    task: [agent for agent in rivals(task) if above_zero(-excess(task, agent))] for task in CONTESTS
}
ours = results[results.agent == OURS]
missed = ours[ours.found.isna()].task.value_counts()
say(f"""
    Our agent finds the best state in {ours.found.count()} of its {len(ours)} runs. Its misses:
    {listed(f"{count} in {task}" for task, count in missed.items())}. These rivals have clearly
    lower regret than it:
""")
say("\n".join(f"- {task}: {listed(names)}" for task, names in winners.items() if names))

discounted = np.stack(runs["line", OURS].discounted).mean(1)
replicated = np.ravel([each["repulsion"]["return"] for each in on_fresh_seeds("05_exploration")])
tuned = results[results.agent.isin(exploration.KNOBS)].groupby(["task", "agent"]).knob.first()
at_an_end = [knob in exploration.KNOBS[agent][::3] for (_, agent), knob in tuned.items()]
greedy, early = runs["line", "epsilon-greedy"], regret_so_far("landscape 2D", OURS).mean(0)
say(f"""
    On the line its discounted return is {plus_minus(discounted)}, against {plus_minus(replicated)}
    for [our replication of the paper's agent](06_gaps.ipynb#Ten-fresh-seeds). In 2D it searches
    widely before it settles: {early[9] / early[-1]:.0%} of its regret comes in the first ten
    episodes.

    Epsilon-greedy succeeds on the line in {greedy.found.count()} of {len(greedy)} runs, fewer than
    in [the paper's table](05_exploration.ipynb). It is another agent: it has this chapter's model
    and planner, and tuning for return gave it only {greedy.knob.iloc[0]:.0%} random moves.

    Of the rivals' {len(tuned)} tuned settings, {sum(at_an_end)} are the least or the greatest value
    tried, so a wider search might help them.
""")

# %% [markdown]
# This build plays the start of several contests again. It checks that `explore`, given no agent,
# matches the stored results, and that our agent finds less once its repulsion is switched off.

# %% tags=["hide-input"]
from repulsive import Agent, GridStates, LearntWorld, Optimistic


def play_again(task, agent=None, count=8, episodes=6, **options):
    envs = iter(exploration.TASKS[task](count, 0).envs)
    return explore(envs.__next__, agent, episodes=episodes, runs=count, **options)


def assert_as_stored(live, task, agent, slack):
    count, episodes = live.returns.shape
    expected = np.stack(runs[task, agent].returns)[:count, :episodes]
    assert_alike(live.returns.mean(1), expected.mean(1), slack)


with checks():
    assert has_succeeded(rollouts)[:, -1].sum() >= 11
    assert_as_stored(rollouts, "line", OURS, slack=0.1)
    assert_as_stored(play_again("deep sea 10", episodes=100), "deep sea 10", "R-max", 0.01)
    unrepelled = Agent(LearntWorld(GridStates(0, 1), reward=Optimistic(strength=0)))
    pushed, still = (
        play_again("landscape 1D", agent, max_steps=20) for agent in (None, unrepelled)
    )
    assert_as_stored(pushed, "landscape 1D", OURS, slack=0.1)
    peaks = lambda live: live.each(lambda episode: episode.rewards.max() > 0.99).any(1).sum()
    assert peaks(pushed) >= peaks(still) + 2

    # What the advice below and the conclusions rest on.
    regret = results.groupby(["task", "agent"]).regret.mean()
    assert ours.found.notna().mean() > 0.95
    assert early[9] > 0.8 * early[-1]
    assert all(above_zero(excess(task, "plain")) for task in CONTESTS)
    assert all(regret[task].idxmin() == "R-max" for task in COUNTED)
    assert "R-max" not in winners["four rooms"]
    assert "optimistic prior" in winners["deep sea 20"]
    assert not above_zero(excess("landscape 2D", "randomized prior"))
    assert regret["landscape 1D"].idxmin() == "repulsion"
    assert round(tuned[:, "repulsion"].max() / tuned[:, "repulsion"].min()) == 30
    assert runs["deep sea 20", "repulsion"].found.isna().all()
    assert runs["deep sea 20", "plain"].found.notna().all()

# %% [markdown]
# ## Advice
#
# - Where nearby states have similar rewards, plain networks generalise smoothly and wrongly, and
#   get stuck. That is where optimistic repulsion pays. It is the default for small Boxes.
# - Where states can be listed and told apart, count them. R-max is level with our agent in four
#   rooms and beats it in Deep Sea, with no network at all. It is the default for numbered
#   (*Discrete*) observations.
# - If you keep the paper's loss as it is, tune its bandwidth. Tuned, it is the best agent on the 1D
#   landscapes, but its best setting varied thirtyfold between tasks. Do not use it on tasks like
#   the larger Deep Sea, where it never found the treasure and a plain network always did.
