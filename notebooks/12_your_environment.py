# %% [markdown]
# # Your own environment
#
# `explore` takes any Gymnasium environment with numbered (*Discrete*) actions, and needs no
# settings. In Acrobot, a motor at the elbow must swing a double pendulum up. Every step costs 1, so
# nothing hints at the goal until it is found.

# %% tags=["nbval-ignore-output"]
import warnings

import gymnasium

from repulsive import explore

# Gymnasium's Acrobot triggers this FutureWarning in NumPy 2.6.
message = "np.append converted Python numeric scalars to arrays before choosing the result dtype"
warnings.filterwarnings("ignore", message, FutureWarning, module="gymnasium")

make_env = lambda: gymnasium.make("Acrobot-v1")
rollouts = explore(make_env)

print(type(rollouts.agent).__name__, "played", rollouts.returns.shape[1], "episodes")

# %% [markdown]
# ## Saving, loading and playing
#
# The trained agent comes back with the rollouts. Its `policy` acts on the best guess, without
# exploring. Limit the steps, since some environments never stop a policy that goes in circles.

# %% tags=["nbval-ignore-output"]
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from repulsive import load_agent

with TemporaryDirectory() as folder:
    path = Path(folder, "acrobot.safetensors")
    rollouts.agent.save(path)
    agent = load_agent(path)


def play(env, agent, run=0, episodes=20, max_steps=500):
    total = 0.0
    for seed in range(episodes):
        observation = env.reset(seed=seed)[0]
        for _ in range(max_steps):
            observation, reward, terminated, truncated, _ = env.step(agent.policy(observation, run))
            total += reward
            if terminated or truncated:
                break
    return total / episodes


print(f"mean return: {play(make_env(), agent):.0f}")

# %% [markdown]
# A file holds no code. If you gave the agent some, such as a network, pass an agent made the same
# way: `load_agent(path, like=agent)`.
#
# ## Going on
#
# An agent that has explored goes on from what it knows. The budget may also be a number of steps.

# %% tags=["nbval-ignore-output"]
more = explore(make_env, agent, steps=10_000)
print(f"mean return: {play(make_env(), more.agent):.0f}")

# %% tags=["remove-input"]
from support import style  # noqa: F401  This sets the look of the figures.

# %% tags=["nbval-ignore-output"]
import matplotlib.pyplot as plt

returns = np.append(rollouts.returns, more.returns[0, :-1])  # The budget cut the last one short.
plt.plot(range(1, len(returns) + 1), returns, "o", color="#882255", markersize=4)
plt.axvline(rollouts.returns.shape[1] + 0.5, color="0.3", linewidth=1, linestyle=":")
plt.gca().set(xlabel="episode", ylabel="return while exploring")
plt.show()

# %% tags=["remove-input", "nbval-ignore-output"]
from support.page import caption

caption(
    "acrobot",
    """Each episode's return. The agent was saved and loaded at the dotted line. The low dots that
    remain are episodes in which it sought only what is new, so judge it by its policy.""",
    "Returns rise from −500 to about −100, with a few low episodes throughout.",
)

# %% [markdown]
# If the environment raises, or you interrupt, the exception's `rollouts` holds the episodes so far
# and the agent. In a notebook, that is `sys.last_value.rollouts`.
#
# ## Which agent you get
#
# | Observations | Default |
# |---|---|
# | Discrete, MultiDiscrete or a Tuple of Discrete, with up to 10,000 states | `Agent`, which counts outcomes and plans |
# | A Box of one or two numbers | `Agent`, which [learns a model](09_never_stuck.ipynb) and plans on a grid |
# | All else: more numbers, images, Dicts and mixed Tuples | [`QLearning`](14_model_free.ipynb) |
#
# All of them allow for chance. Planning takes fewer steps where it fits. In MountainCar, a weak car
# must rock back and forth to reach a flag. `runs` trains independent agents together.

# %% tags=["nbval-ignore-output"]
cars = explore(lambda: gymnasium.make("MountainCar-v0"), episodes=10, runs=10)

reached = cars.each(lambda episode: episode.terminated).any(1)
print(f"{reached.sum()} of {len(reached)} runs reached the flag within 10 episodes")

# %% [markdown]
# Here is the default on other environments. Each of three runs' final policy plays new episodes.
# The threshold is the return that Gymnasium registers as solving the task.

# %% tags=["hide-input", "nbval-ignore-output"]
from support.page import table

budgets = {"MountainCar-v0": 20, "CartPole-v1": None, "CliffWalking-v1": 20}
budgets |= {"FrozenLake-v1": 500, "Taxi-v4": 300, "Blackjack-v1": 600}
scores, rows = {}, {}
for name, episodes in budgets.items():
    make = lambda name=name: gymnasium.make(name)
    trained = explore(make, episodes=episodes, runs=3).agent
    env, tests = make(), 1000 if name == "Blackjack-v1" else 20
    scores[name] = [play(env, trained, run, tests) for run in range(3)]
    rows[name] = {
        "agent": type(trained).__name__,
        "training episodes": episodes or "the default",
        "return of each run": ", ".join(f"{score:.3g}" for score in scores[name]),
        "threshold": env.spec.reward_threshold and f"{env.spec.reward_threshold:g}",
    }
table(rows, "environment")

# %% [markdown]
# For continuous actions, wrap the environment in Gymnasium's `DiscretizeAction`.
#
# ## Pixels, and your own network
#
# `QLearning` flattens each observation as Gymnasium does, and standardises it. Your network is made
# from the numbers of inputs and outputs. This one sees frames of the four rooms, in which a return
# above 25 needs the far reward.

# %% tags=["nbval-ignore-output"]
from torch import nn

from repulsive import QLearning, mlp

make_rooms = lambda: gymnasium.make("repulsive/FourRooms-v0", rewards={(3, 3): 0.5, (10, 10): 1})


def network(inputs, outputs):
    return nn.Sequential(nn.Linear(inputs, 32), nn.LayerNorm(32), *mlp(32, outputs, (64,)))


from_pixels = play(make_rooms(), explore(make_rooms, QLearning(network), episodes=70).agent)
print("return:", from_pixels)

# %% [markdown]
# If you can list the states, the planner takes them in any form.

# %% tags=["nbval-ignore-output"]
from repulsive import Agent, CountedWorld, ListedStates

maze = make_rooms().unwrapped
planner = Agent(CountedWorld(ListedStates([maze.frame(cell) for cell in maze.cells])))
from_a_list = play(make_rooms(), explore(make_rooms, planner, episodes=15).agent)
print("return:", from_a_list)

# %% [markdown]
# ## Your own agent
#
# `explore` runs anything that has these four methods and `episodic`, as `AgentProtocol` describes.
# One agent plays all the runs, so observations, actions and steps come by the run's number. This is
# Q-learning with a table.


# %% tags=["nbval-ignore-output"]
class TableOfValues:
    episodic = False  # Runs need not wait for one another.

    def start(self, task):
        self.q = np.zeros((len(task.rngs), task.observations.n, task.actions.n))

    def act(self, observations):
        return {run: self.policy(state, run) for run, state in observations.items()}

    def observe(self, steps):
        for run, step in steps.items():
            ahead = 0 if step.terminated else self.q[run, step.arrival].max()
            self.q[run, step.observation, step.action] = step.reward + ahead

    def learn(self, exploring):
        pass  # It has learnt at every step.

    def policy(self, observation, run=0):
        return int(self.q[run, observation].argmax())


make_cliff = lambda: gymnasium.make("CliffWalking-v1", max_episode_steps=200)
from_a_table = play(make_cliff(), explore(make_cliff, TableOfValues(), episodes=100).agent)
print("return:", from_a_table)

# %% tags=["hide-input"]
from support.page import checks

floors = {"MountainCar-v0": -140, "CartPole-v1": 300, "CliffWalking-v1": -13}
floors |= {"FrozenLake-v1": 0.5, "Taxi-v4": 5, "Blackjack-v1": -0.3}
with checks():
    assert play(make_env(), agent) == play(make_env(), rollouts.agent) > -250
    assert play(make_env(), more.agent) > -150
    assert reached.mean() >= 0.9
    assert all(np.median(scores[name]) >= floor for name, floor in floors.items())
    assert min(from_pixels, from_a_list) > 25
    assert from_a_table == -13

# %% [markdown]
# ## Something to try
#
# Switch the curiosity off, and move at random a tenth of the time instead. Which reward does the
# agent settle for?
#
# ```python
# dithering = QLearning(curious=False, epsilon=0.1)
# print(play(make_rooms(), explore(make_rooms, dithering, episodes=70).agent))
# ```
