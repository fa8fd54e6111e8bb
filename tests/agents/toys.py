"""Small environments whose best policies are known."""

import gymnasium
import numpy as np
from gymnasium.spaces import Discrete


class Toy(gymnasium.Env):
    """``move(state, action, rng)`` gives the next state, the reward, and whether it is over."""

    def __init__(self, move, observations, actions=None):
        self.move, self.observation_space = move, observations
        self.action_space = actions or Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = 0
        return self.seen(), {}

    def step(self, action):
        self.state, reward, over = self.move(self.state, action, self.np_random)
        return self.seen(), reward, over, False, {}

    def seen(self):
        return np.array([self.state], float) if self.observation_space.shape else self.state


def greedy_return(env, agent, run=0, seed=0):
    observation, total, over = env.reset(seed=seed)[0], 0, False
    while not over:
        observation, reward, *ends, _ = env.step(agent.policy(observation, run))
        total, over = total + reward, any(ends)
    return total


def cliff():
    return gymnasium.make("CliffWalking-v1", max_episode_steps=200)


def jump(state, action, rng):
    """A jump lands anywhere. Its average landing pays 1, but on average it pays -0.4."""
    place = rng.random() if action else 0.1 + 0.01 * rng.random()
    return place, (1 if abs(place - 0.5) < 0.15 else -1) * action, False


def gamble(chance, prize, loss):
    """After one step to somewhere in [0.5, 0.6], action 1 gambles and action 0 does not."""

    def move(state, action, rng):
        if not state:
            return 0.5 + 0.1 * rng.random(), 0, False
        return 1, action * (prize if rng.random() < chance else loss), True

    return move


def risky_road(state, action, rng):
    """Speeding pays a little more, and one time in five ends a long and well-paid drive."""
    return rng.random(), 1 + 0.5 * action, bool(action and rng.random() < 0.2)


def share_of_ones(agent, places, run=0):
    return np.mean([agent.policy(np.array([place]), run) for place in places])
