# %% [markdown]
# # Exploration on a line
#
# An agent that always does what looks best never learns about the rest. Here it stands on a line of
# ten positions, starts at 0, and may move up to three places a step, for ten steps an *episode*.
# The reward is our two-peaked curve. The low peak is next to the start, and the high one lies
# beyond a valley.
#
# A *policy* gives a move for each position, and the *greedy* policy always takes the move that
# looks best. The simplest remedy, **ε-greedy**, acts at random now and then. But to cross a valley
# it needs several lucky moves in a row, and it keeps paying for its random moves once it knows the
# way.
#
# **Posterior sampling** explores on purpose. Before each episode, the agent draws one model of the
# world that fits all it has seen, and follows the best plan for that model. If the model imagines
# riches somewhere unseen, the agent walks all the way there. It either finds them, or learns that
# they are not there. This only works if the models differ where there is no data. If every draw
# continues the downhill slope, the agent stays put for ever.
#
# The paper's Algorithm 1 draws its models with the repulsive loss. It claims that the agent then
# reaches the best position in 36 of 38 runs, against 10 to 12 for ε-greedy (**C6**), and earns a
# higher return (**C7**).
#
# ## The agent
#
# After each episode it trains two fresh networks on all its steps so far: one predicts the reward,
# and one, the *transition* network, where a move leads. Each is repelled from the previous
# episode's. It then finds the best policy for them by *value iteration*, which works backwards from
# the rewards. It sees only what the environment's `step` returns.
#
# This is the paper's pseudo-code, in short.
#
# > Start with a uniform policy and $\mathcal{D} = \{\}$. Then, for each episode:
# >
# > 1. Follow the policy, and add the steps $(s, a, r, s')$ to $\mathcal{D}$.
# > 2. Sample a reward function $R$, using pairs $(s', r)$.
# > 3. Sample a transition function $T$, using pairs $((s, a), s')$.
# > 4. Define the approximate model $(R, T)$.
# > 5. Find its optimal policy, and make that the policy.
#
# And this is the code that runs below: the heart of `PSRL`, in `repulsive/agents/psrl.py`.
# `explore` calls `act` and `observe` at each step, and `learn` after each episode. One agent plays
# many independent runs, so that their networks can train as one batch.

# %% tags=["remove-input", "nbval-ignore-output"]
from repulsive import PSRL
from support.page import source

source(PSRL.act, PSRL.observe, PSRL.learn, PSRL.sample)

# %% [markdown]
# `line_agent` gives it the paper's settings, and our choices where the paper is silent.

# %% tags=["remove-input", "nbval-ignore-output"]
from repulsive.paper import line_agent

source(line_agent)

# %% [markdown]
# We read the paper's ε values, 0.95, 0.9 and 0.5, as the chance of the greedy move, so 0.95 means
# 5% random moves.

# %% tags=["parameters"]
SEED, RUNS, EPISODES = 0, 38, 50

# %% tags=["experiment"]
from repulsive import explore
from repulsive.paper import Diary, line, line_agent

rollouts, diaries = {}, {}


def play(name, agent):
    diary = diaries[name] = Diary()  # It keeps each episode's plan, for the figures.
    rollouts[name] = explore(line, agent, episodes=EPISODES, runs=RUNS, seed=SEED, callback=diary)


play("repulsion", line_agent())
play("ε-greedy 0.95", line_agent(repel=False, epsilon=0.05))
play("ε-greedy 0.9", line_agent(repel=False, epsilon=0.1))
play("ε-greedy 0.5", line_agent(repel=False, epsilon=0.5))

# %% [markdown]
# We add two agents. The *plain* one is the control that the paper lacks: no repulsion and no random
# moves. The *naive* one repels, but takes the obvious choices where the paper is silent: raw
# inputs, and one training row for every visit.

# %%
play("plain", line_agent(repel=False))
play("naive repulsion", line_agent(standardise=False, count_repeats=True))

# %% [markdown]
# ## Success and return
#
# This is the paper's Table 1. A *run* is one agent learning for 50 episodes. It *succeeds* if it
# visits the best position at least once. The *return* is the sum of an episode's rewards,
# *discounted* so that each step counts 0.99 times the one before, and averaged over the 50
# episodes. Brackets and ± give 95% intervals over runs.

# %% tags=["experiment", "hide-input"]
from benchmarks.claims import measures

results = {name: measures.of_runs(each) for name, each in rollouts.items()}

# %% tags=["remove-input", "nbval-ignore-output"]
import numpy as np

from repulsive import bimodal_reward
from repulsive.paper import TABLE_1
from support.intervals import plus_minus, share
from support.page import checks, figure, listed, say, table, verdict

rows = {
    name: {
        "success": share(runs["success"]),
        "paper's success": f"{TABLE_1[name][0]}/38" if name in TABLE_1 else None,
        "return": plus_minus(runs["return"]),
        "paper's return": TABLE_1[name][1] if name in TABLE_1 else None,
    }
    for name, runs in results.items()
}
table(rows, "agent")
best, local = (
    bimodal_reward(np.array(path) / 9) @ 0.99 ** np.arange(10)
    for path in ([3, 6] + [7] * 8, [2] * 10)
)
say(f"For scale, the best policy returns {best:.2f}, and staying on the low peak {local:.2f}.")

# %% tags=["hide-input", "nbval-ignore-output"]
from repulsive import plots
from repulsive.paper import has_succeeded
from support.style import INK, colour, panels

succeeded = {name: has_succeeded(each) for name, each in rollouts.items()}
returns = {name: each.discounted(0.99) for name, each in rollouts.items()}
drawing, (left, right) = panels(1, 2, height=3.9)
dashes = {"ε-greedy 0.95": ":", "ε-greedy 0.5": "--", "naive repulsion": "--"}
for name in rollouts:
    style = {"color": colour(name), "linestyle": dashes.get(name, "-")}
    left.plot(range(1, EPISODES + 1), succeeded[name].mean(0), label=name, **style)
    if name in ("repulsion", "ε-greedy 0.9", "ε-greedy 0.5", "plain"):
        plots.learning_curve(returns[name], ax=right, linewidth=1.3, **style)
left.set(xlabel="episode", title="share of runs successful", ylim=(0, 1.02))
right.set(title="discounted return", ylabel="", ylim=(3.5, 7.2))
right.hlines([best, local], 1, EPISODES, INK, linewidth=0.8, zorder=5)
drawing.legend(loc="outside lower center", ncols=3, columnspacing=1)
figure(
    drawing,
    "line-curves",
    """The paper's Table 1, episode by episode. On the right are four of the agents, with 95%
    intervals over runs. The black lines are the returns of the best policy and the low peak.""",
    """Success and return by episode for six agents. Repulsion rises towards the best return.
    Acting at random half of the time succeeds soon, and earns the least.""",
)

# %% [markdown]
# Compare the two panels. Acting at random half of the time succeeds quickly and earns the least, so
# success alone says little. And the plain agent also explores, because a freshly initialised
# network is already a somewhat random draw.
#
# ## One escape, up close
#
# We show the first run whose first success came in episode 5 or later: the models with which it
# began that episode, the one before, and the one after.

# %% tags=["hide-input", "nbval-ignore-output"]
from support.policy import draw_plan, explain_plans

first = succeeded["repulsion"].argmax(1)
run = int(np.argmax((first >= 4) & (first < EPISODES - 1)))
escape, earned = first[run], returns["repulsion"][run]
drawing, axes = panels(1, 3, sharey=True, height=3.7)
for ax, episode in zip(axes, range(escape - 1, escape + 2), strict=True):
    strip = draw_plan(ax, diaries["repulsion"], rollouts["repulsion"], run, episode, "repulsion")
    ax.set_title(f"episode {episode + 1}\nreturn {earned[episode]:.2f}")
explain_plans(axes, strip)
figure(
    drawing,
    "line-escape",
    f"""The paper's Figure 8: the sampled reward before three consecutive episodes of run {run + 1}.
    The background is the move planned at each position: red to the right, blue to the left, yellow
    to stay.""",
    """Three plots of a sampled reward over its plan. In the last, the high peak is visited.""",
)
later = earned[escape + 1 :]
say(f"""
    With the middle plan the agent reaches the best position, so the last panel has a dot there.
    That need not end its mistakes, since each plan also rests on a sampled model of the moves.
    Of this run's {len(later)} remaining episodes, {np.sum(later > best - 0.05)} earn within 0.05 of
    the best return, and {np.sum(later < local)} earn less than the low peak.
""")

# %% [markdown]
# Step through that whole run, beside ε-greedy's run with the same first episode. That episode is
# random, and has no plan.


# %% tags=["hide-input", "nbval-ignore-output"]
from support.explorer import Explorer


def side_by_side(episode):
    drawing, axes = panels(1, 2, sharey=True, height=3.4)
    for ax, name in zip(axes, ["repulsion", "ε-greedy 0.9"], strict=True):
        strip = draw_plan(ax, diaries[name], rollouts[name], run, episode - 1, name)
        ax.set_title(f"{name}: return {returns[name][run, episode - 1]:.2f}")
    explain_plans(axes, strip)
    return drawing


episodes = range(2, EPISODES + 1)
Explorer(side_by_side, {"episode": episodes}, "Two agents' sampled rewards and plans.")

# %% [markdown]
# ## Verdict

# %% tags=["remove-input", "nbval-ignore-output"]
from benchmarks.claims.criteria import GREEDY, earns_more, succeeds_more
from benchmarks.claims.evidence import judged, on_fresh_seeds

wins = {name: sum(runs["success"]) for name, runs in results.items()}
means = {name: np.mean(runs["return"]) for name, runs in results.items()}
in_table = ["repulsion", *GREEDY]
verdict(
    **judged("C6", results),
    ours="{} of {runs} runs, against {}, {} and {}".format(*map(wins.get, in_table), runs=RUNS),
)
verdict(
    **judged("C7", results),
    ours="{:.2f}, against {:.2f}, {:.2f} and {:.2f}".format(*map(means.get, in_table)),
)
fresh = on_fresh_seeds("05_exploration")
rates = {name: np.mean([each[name]["success"] for each in fresh]) for name in in_table}
lead = {True: "a significant lead", False: "no significant lead"}
ours, plain = results["repulsion"], results["plain"]
say(f"""
    Over the plain control, repulsion has {lead[succeeds_more(ours, plain)]} in success
    ({wins["repulsion"]} runs against {wins["plain"]}), and {lead[earns_more(ours, plain)]} in
    return ({means["repulsion"]:.2f} against {means["plain"]:.2f}). With the naive choices it
    succeeds in {wins["naive repulsion"]} runs and earns {means["naive repulsion"]:.2f}.

    Our ε-greedy agents succeed far more often than the paper's, which leaves C6 on an edge. Over
    {len(fresh)} other seeds, repulsion succeeds in {rates["repulsion"]:.0%} of runs, and the three
    rivals in {listed(f"{rates[name]:.0%}" for name in GREEDY)}. With 38 runs, such a lead is
    significant only some of the time. [The gaps](06_gaps.ipynb) looks for the paper's baselines.
""")

# %% tags=["hide-input"]
with checks():  # Runs are chaotic, so these leave room for another processor.
    assert (round(best, 2), round(local, 2)) == (6.97, 5.86)
    assert wins["repulsion"] >= 31
    assert wins["repulsion"] > wins["plain"] > 15
    assert means["repulsion"] > max(6.25, means["ε-greedy 0.9"])
    assert min(wins[name] for name in GREEDY) > 20
    assert wins["ε-greedy 0.5"] >= 35
    assert min(means, key=means.get) == "ε-greedy 0.5"
    assert escape >= 4
    assert rates["ε-greedy 0.9"] < rates["repulsion"] <= rates["ε-greedy 0.5"]
    for name in in_table:  # The stored seeds must describe the agents that ran here.
        stored = np.mean([each[name]["return"] for each in fresh])
        assert abs(means[name] - stored) < 0.25

# %% [markdown]
# ## What we had to choose
#
# - Episodes last ten steps, moves stop at the ends, and the reward is paid on arrival. With these
#   rules the paper's returns lie around that of the low peak, as they should.
# - Inputs are standardised. Algorithm 1 keeps its data as a set, so each distinct step counts once.
# - Every agent trains the 1D experiment's network for 300 optimiser steps after each episode. The
#   learning rate was chosen on another seed. The transition network predicts the change of
#   position.
#
# [The gaps](06_gaps.ipynb) varies these choices, and tries the other readings of ε.
#
# ## Something to try
#
# Most of the paper's log-uniform bandwidths are tiny. How much sooner does a bolder agent escape?
# Run this in a new cell.
#
# ```python
# from repulsive.paper import has_succeeded
#
# play("bold repulsion", line_agent(sigma=(0.1, 1)))
# for name in "repulsion", "bold repulsion":
#     print(name, has_succeeded(rollouts[name])[:, 9].sum(), "runs succeed within ten episodes")
# ```
