# %% [markdown]
# # A model-free agent
#
# Every agent so far plans over a list of states, which rules out a robot arm or a screen of pixels.
# The paper ends by proposing its loss for *model-free* agents, which learn what each action is
# worth without learning where it leads. Does repulsion help them to explore?
#
# ## A reason to explore
#
# `QLearning` keeps [the last chapter's](09_never_stuck.ipynb) network $h$. By
# [Equation 1](01_idea.ipynb#The-loss) it learns 0 at the pairs of state and action that were tried,
# and is pushed from 0 at the other actions and at nearby states. So a large $h$ means *new*.
#
# The agent learns two values for each action: the reward to come, and the chance of soon doing
# something new. Two steps in five follow the second alone. The rest follow a mixture, and the final
# policy follows the first. Neither depends on the units of the observations or of the rewards.
#
# In this MountainCar, only the flag pays. The *control* has the same $h$ and never repels it. It
# still explores, because $h$ starts far from 0 and stays so where there is no data.

# %% tags=["nbval-ignore-output"]
import gymnasium

from repulsive import QLearning, explore


class PaysAtTheFlag(gymnasium.Wrapper):
    def step(self, action):
        observation, _, terminated, truncated, info = self.env.step(action)
        return observation, float(terminated), terminated, truncated, info


make_env = lambda: PaysAtTheFlag(gymnasium.make("MountainCar-v0"))
agents = {
    "repulsion": QLearning(),
    "no repulsion": QLearning(repulsion=0),
    "epsilon-greedy": QLearning(curious=False, epsilon=lambda step: max(1 - step / 4000, 0.1)),
}
rollouts = {name: explore(make_env, agent, steps=4000, runs=4) for name, agent in agents.items()}

flags = {
    name: [sum(episode.terminated for episode in run) for run in each.episodes]
    for name, each in rollouts.items()
}
for name, counts in flags.items():
    print(f"{name}: each run reached the flag {counts} times")

# %% tags=["hide-input", "nbval-ignore-output"]
import numpy as np

from support.page import checks, figure, listed, say, stored, table
from support.style import GREY, INK, WINE, colour, panels

shades = {"repulsion": WINE, "no repulsion": GREY, "Stable-Baselines3": INK}
shade = lambda agent: shades.get(agent, colour(agent))
drawing, axes = panels(1, 3, height=2.6, sharex=True, sharey=True)
for ax, (name, each) in zip(axes, rollouts.items(), strict=True):
    for episode in each.episodes[0]:
        ax.plot(*episode.observations.T, color=shade(name), linewidth=0.6, alpha=0.7)
    ax.axvline(0.5, color=INK, linewidth=1, linestyle=":")
    ax.set(title=name, xlabel="position")
axes[0].set_ylabel("velocity")
figure(
    drawing,
    "model-free-paths",
    "Where each agent's first run went in 4,000 steps. The flag is at the dotted line.",
    "Three plots of paths. Both curious agents spiral far out, and epsilon-greedy stays nearer.",
)

# %% [markdown]
# ## The contest
#
# Our agent runs with its defaults on every task. Three rivals are the same agent with another way
# to explore:
#
# - *No repulsion* is the control, which is in effect random network distillation.
# - *Epsilon-greedy* acts at random, less and less over the first fifth of the steps.
# - *Heads with priors* follows one of five bootstrapped estimates in each episode, each with a
#   [randomized prior](../book/bibliography.md).
#
# The last two have a setting to tune: the final epsilon, and the priors' scale. Each was chosen among
# three values on other seeds, once for Deep Sea and once for all other tasks. *Stable-Baselines3* is that library's DQN with the
# settings that RL Baselines3 Zoo publishes for the task. They were tuned for 50,000 to 120,000
# steps, and we stop them at our budget. At full length, the Zoo reports that they solve all three.
#
# Four rooms and Deep Sea are seen as pixels, with no list of states. We developed the agent on
# those and on the first four tasks, with other seeds. MiniGrid's DoorKey and MinAtar's Breakout
# were first run when its setting was fixed. That setting had far more tuning than any rival's, and
# it was tuned with the repulsion on.

# %% tags=["hide-input", "nbval-ignore-output"]
from benchmarks import model_free, study
from benchmarks.model_free import CONTROL, DQN, GREEDY, HEADS, OURS, TASKS

results = study.load("model_free")
runs = {key: rows.set_index("run") for key, rows in results.groupby(["task", "agent"])}
everyone = [OURS, CONTROL, GREEDY, HEADS, DQN]
entrants = lambda task: [agent for agent in everyone if (task, agent) in runs]

drawing, axes = panels(4, 2, height=7, sharey=True)
for ax, task in zip(axes.flat, model_free.RUNS, strict=True):
    for agent in entrants(task):
        scores = runs[task, agent].score
        rows = everyone.index(agent) + np.linspace(-0.25, 0.25, len(scores))
        ax.plot(scores, rows, "o", color=shade(agent), markersize=4, alpha=0.75)
    if TASKS[task].solved is not None:
        ax.axvline(TASKS[task].solved, color=INK, linewidth=1, linestyle=":")
    ax.set(title=task, yticks=range(5), yticklabels=everyone, ylim=(4.6, -0.6))
drawing.supxlabel("mean return of the final policy", fontsize="medium")
figure(
    drawing,
    "model-free-scores",
    "Each dot is one run's final policy, on new episodes. From the dotted line on, it solves the task.",
    "Eight panels of final returns for up to five agents.",
)

# %% [markdown]
# The table counts the runs that solve each task, with a 95% interval for their share. Breakout has
# no such mark, so it shows the mean score. Few runs make wide intervals.

# %% tags=["remove-input", "nbval-ignore-output"]
from support.intervals import above_zero, assert_alike, plus_minus, share

solved = lambda task, agent: runs[task, agent].score >= TASKS[task].solved


def outcome(task, agent):
    if TASKS[task].solved is None:
        return plus_minus(runs[task, agent].score, ".1f")
    return share(solved(task, agent))


played = [task for task in TASKS if entrants(task)]
rows = {
    f"{task}, {TASKS[task].steps:,} steps": {
        agent: outcome(task, agent) for agent in entrants(task)
    }
    for task in played
}
table(rows, "task")
stored(results, "model_free")

# %% [markdown]
# ## How much is due to repulsion?
#
# A final score hides how soon an agent found the goal. This is the median number of steps until it
# first did, and the difference that repulsion makes, paired by run, with its 95% interval. A run
# that never found the goal counts as the whole budget.

# %% tags=["remove-input", "nbval-ignore-output"]
found = lambda task, agent: runs[task, agent].found.astype(float).fillna(TASKS[task].steps)
saved = lambda task: (found(task, CONTROL) - found(task, OURS)).dropna()
gained = lambda task: (runs[task, OURS].score - runs[task, CONTROL].score).dropna()
sought = ["sparse MountainCar", "four rooms", "Deep Sea 20", "DoorKey 5x5"]
rows = {
    task: {agent: f"{found(task, agent).median():,.0f}" for agent in everyone[:4]}
    | {"steps saved by repulsion": plus_minus(saved(task), ",.0f")}
    for task in sought
}
table(rows, "first goal in")

# %% [markdown]
# ## Speed
#
# All runs are members of one batch. Every agent here takes one gradient step for two steps of
# MountainCar. Ours also takes half as many again for $h$. Stable-Baselines3's published setting has
# wider layers and larger batches than ours, so we also time it at our sizes.

# %% tags=["remove-input", "nbval-ignore-output"]
speeds = study.load("model_free_speed")
rate = speeds.set_index(["agent", "runs", "steps"]).rate
theirs, theirs_small = rate[DQN].item(), rate[f"{DQN} at our sizes"].item()
rows = {
    f"{'QLearning' if agent == OURS else agent}, {count} × {steps:,} steps": {
        "steps a second": f"{value:,.0f}",
        "times the published DQN": f"{value / theirs:.1f}",
        "times the small DQN": f"{value / theirs_small:.1f}",
    }
    for (agent, count, steps), value in rate.items()
}
table(rows, "on one core")
stored(speeds, "model_free")

# %% [markdown]
# ## Verdict

# %% tags=["remove-input", "nbval-ignore-output"]
marked = [task for task in played if TASKS[task].solved is not None]
counts = {
    task: f"{task} ({solved(task, OURS).sum()} of {len(runs[task, OURS])})" for task in marked
}
usually = [task for task in marked if solved(task, OURS).mean() >= 0.9]
sooner, later = ([t for t in sought if above_zero(sign * saved(t))] for sign in (1, -1))
better, worse = ([t for t in model_free.RUNS if above_zero(sign * gained(t))] for sign in (1, -1))
mean = results.groupby(["task", "agent"]).score.mean()
ahead = {
    task: [agent for agent in entrants(task) if mean[task, agent] > mean[task, OURS] + 0.01]
    for task in played
}
say(f"""
    **With one setting,** at least nine runs in ten solve {listed(usually)}. Fewer solve
    {listed(counts[task] for task in marked if task not in usually)}.

    **Repulsion against its control.** Tasks on which it finds the goal clearly sooner:
    {listed(sooner)}. Clearly later: {listed(later)}. Tasks on which it ends with a clearly better
    policy: {listed(better)}. Clearly worse: {listed(worse)}.

    **Rivals with a higher mean score than ours,** clearly or not:
""")
say("\n".join(f"- {task}: {listed(names)}" for task, names in ahead.items() if names))

# %% tags=["hide-input"]
with checks():
    assert sum(flags["repulsion"]) > sum(flags["epsilon-greedy"])
    speed_of = lambda name: np.mean(
        [e.observations[:, 1].std() for e in rollouts[name].episodes[0]]
    )
    assert min(speed_of("repulsion"), speed_of("no repulsion")) > 1.3 * speed_of("epsilon-greedy")
    sparse = TASKS["sparse MountainCar"]
    live = [model_free.first_goal(sparse, run) or 4000 for run in rollouts["repulsion"].episodes]
    assert_alike(live, found("sparse MountainCar", OURS)[:4].clip(upper=4000), slack=500)

    # What the advice below and the conclusions rest on.
    assert set(marked[:6]) <= set(usually)
    assert sooner == better == ["Deep Sea 20"]
    assert not later + worse
    assert not any(solved("Deep Sea 20", agent).any() for agent in everyone[1:4])
    assert not any(solved("DoorKey 5x5", agent).any() for agent in everyone[:4])
    assert runs["DoorKey 5x5", OURS].found.notna().all()
    assert solved("MountainCar", GREEDY).all()
    assert solved("sparse MountainCar", HEADS).all()

# %% [markdown]
# - **Repulsion earns its place on Deep Sea, and measurably nowhere else.** There, the way on is
#   always an untried action in a known state. A plain $h$ forgets that it is new as it learns the
#   other action, and the push remembers. Elsewhere the random start of $h$ is enough.
# - **Where every step costs, curiosity adds little.** Epsilon-greedy solves the usual MountainCar
#   in this agent too. Heads with priors also solve the sparse one.
# - **Finding is not learning.** In DoorKey our agent reaches the goal early in every run, but so
#   seldom that within this budget no final policy does. Breakout needs far more steps, too.

# %% [markdown]
# ## What we had to choose
#
# - The values come from a 64-64 network with LayerNorm, which adds each action's advantage to the
#   state's value. Every 32 steps it fits λ-returns along stretches of eight remembered steps.
# - As in Algorithm 1, the data are a set: a pair that was tried once is drawn as often as a common
#   one. A quarter of the draws are recent steps.
# - Networks hear of a step only at their next round. So within an episode, each exact repeat of a
#   pair halves how new it is. That is a count. The control has it too, but the other rivals do
#   not, which may be why they fail in four rooms.
# - When the budget is spent, the values train a little longer under a falling learning rate.
#
# ## Something to try
#
# On a smaller Deep Sea, does the push still matter? This prints the episode in which each run
# first got its best return, if that was the treasure.
#
# ```python
# sea = lambda: gymnasium.make("repulsive/DeepSea-v0", size=12)
# for repulsion in 0, 0.1, 0.3:
#     returns = explore(sea, QLearning(repulsion=repulsion), episodes=300, runs=4).returns
#     print(repulsion, [int(run.argmax()) if run.max() > 0.9 else None for run in returns])
# ```
