"""Algorithm 1, held against its pseudo-code."""

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box
from gymnasium.wrappers import TimeLimit
from toys import Toy, greedy_return

from repulsive import PSRL, ListedStates, Uniform, bimodal_reward, explore, paper

POSITIONS = np.arange(10) / 9


def test_the_policy_is_optimal_for_the_sampled_networks():
    agent = explore(paper.line, paper.line_agent(steps=50), episodes=3, runs=2).agent
    states = agent.states.points
    for run in range(2):
        reward, transition = (agent.networks[name].member(run) for name in ("reward", "transition"))
        arrivals, paid = np.zeros((7, 10), int), np.zeros((7, 10))
        for a, s in np.ndindex(7, 10):
            end = states[s] + transition(torch.tensor([*states[s], *np.eye(7)[a]]).float()).item()
            arrivals[a, s] = abs(states - end).argmin()
            paid[a, s] = reward(torch.tensor(states[arrivals[a, s]]).float()).item()
        values = np.zeros((7, 10))
        for _ in range(3000):
            values = paid + 0.99 * values.max(0)[arrivals]
        np.testing.assert_allclose(agent.values[run], values, rtol=2e-3, atol=1e-3)


@pytest.mark.parametrize(("weight", "differs"), [(0.03, True), (0, False)])
def test_each_sample_fits_the_data_and_is_pushed_from_the_last(weight, differs):
    def make():  # It never leaves the first three positions.
        move = lambda state, action, rng: (rng.integers(3) / 9, 0.0, False)  # noqa: E731
        return TimeLimit(Toy(move, Box(0, 1, (1,), float)), 20)

    def keep(agent):
        samples.append(agent.networks["reward"](agent.states.points)[..., 0])

    samples, states = [], ListedStates(POSITIONS)
    agent = PSRL(states, POSITIONS[-1:], weight=weight, bandwidth=Uniform(0.5, 0.5))
    explore(make, agent, episodes=3, runs=6, callback=keep)
    assert samples[1][:, :3].abs().max() < 0.05
    assert ((samples[1] - samples[0])[:, -1].abs().median() > 1) == differs


def test_it_finds_the_far_peak():
    agent = explore(paper.line, paper.line_agent(sigma=(0.3, 1)), episodes=15, runs=5).agent
    best = bimodal_reward(np.array([3, 6] + [7] * 8) / 9).sum()
    assert np.median([greedy_return(paper.line(), agent, run) for run in range(5)]) > 0.97 * best


def test_it_plans_no_further_than_an_ending():
    def make():  # Every arrival pays 1, and action 1 ends the episode.
        move = lambda state, action, rng: (0, 1, bool(action))  # noqa: E731
        return TimeLimit(Toy(move, Box(0, 1, (1,), float)), 9)

    agent = explore(make, PSRL(ListedStates([0, 1]), steps=50), episodes=4, runs=3).agent
    np.testing.assert_allclose(agent.values[:, :, 0], [[100, 1]] * 3, rtol=0.1)
