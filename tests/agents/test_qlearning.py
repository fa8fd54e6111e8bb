"""The model-free agent, held against values that are known exactly."""

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Text, Tuple
from gymnasium.wrappers import TimeLimit, TransformObservation, TransformReward
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from toys import Toy, greedy_return, jump, risky_road, share_of_ones

from repulsive import QLearning, Step, explore, mlp
from repulsive.agents import novelty, qlearning
from repulsive.agents.memory import Memory
from repulsive.agents.networks import Networks
from repulsive.agents.values import lambda_returns

UNIT = Box(0, 1, (1,), float)


@pytest.fixture
def hasty(monkeypatch):
    """Tests of plumbing need no long final training."""
    monkeypatch.setattr(qlearning, "_FINAL_ROUNDS", 4)


def corridor(length=5, limit=12):
    """Action 1 leads to a prize at the end. Action 0 steps back, and pays a little."""

    def move(state, action, rng):
        state = max(state + 2 * action - 1, 0)
        return state, 5.0 if state == length else 0.01 * (1 - action), state == length

    return TimeLimit(Toy(move, Discrete(length + 1)), limit)


def memory_of(episodes, capacity=1000):
    """From lists of ``(state, action, reward)``. Every other episode terminates."""
    memory = Memory(capacity)
    for index, episode in enumerate(episodes):
        for number, (state, action, reward) in enumerate(episode, 1):
            last, seen = number == len(episode), np.float32(np.atleast_1d(state))
            ends = last and index % 2 == 0
            memory.add(Step(seen, action, float(reward), seen + 1, ends, last and not ends, number))
    memory.survey(0.9)
    return memory


def test_the_values_are_those_of_dynamic_programming():
    rng = np.random.default_rng(0)
    rewards, moves = rng.normal(size=(4, 2)), rng.dirichlet(np.ones(5), (4, 2))

    def move(state, action, rng):
        arrival = int(rng.choice(5, p=moves[state, action]))
        return arrival, rewards[state, action], arrival == 4

    make = lambda: TimeLimit(Toy(move, Discrete(5)), 7)  # noqa: E731
    rollouts = explore(make, QLearning(discount=0.8, epsilon=0.3), steps=2000)
    agent, seen, exact = rollouts.agent, np.zeros((4, 2, 5)), np.zeros((4, 2))
    for states, actions, *_ in rollouts.episodes[0]:
        np.add.at(seen, (states[:-1], actions, states[1:]), 1)
    for _ in range(200):
        exact = rewards + 0.8 * (seen / seen.sum(2, keepdims=True))[..., :4] @ exact.max(1)
    units = agent.memories[0].units
    learnt = agent.values(units.standardised(np.eye(5)[:4]))[0, :, :2].numpy()
    best = units.mean_return + units.return_range * learnt.max(1)
    np.testing.assert_allclose(best, exact.max(1), atol=0.15)
    assert [agent.policy(state) for state in range(4)] == list(exact.argmax(1))


@given(st.integers(0, 1000))
def test_lambda_returns_are_a_mixture_of_n_step_returns(seed):
    rewards, best = np.random.default_rng(seed).normal(size=(2, 5))
    n_step = [rewards[:n] @ 0.9 ** np.arange(n) + 0.9**n * best[n - 1] for n in range(1, 6)]
    mixed = np.array([0.3, 0.3 * 0.7, 0.7**2]) @ n_step[:3]  # The fourth action is not greedy.
    traces = np.array([0.7, 0.7, 0.7, 0, 0.7])
    columns = np.array([rewards, np.full(5, 0.9), best, traces, np.zeros(5)])[..., None]
    assert lambda_returns(*columns)[0, 0] == pytest.approx(mixed)


@pytest.mark.parametrize(("repulsion", "stays_new"), [(QLearning.repulsion, True), (0, False)])
def test_repulsion_keeps_an_untried_action_new(repulsion, stays_new):
    """Action 1 is tried only to the left of 0, and a plain network soon takes it as known."""
    places = np.linspace(-1, 1, 400)
    memory = memory_of([[(x, int(x < 0.8 and i % 2), 0) for i, x in enumerate(places)]])
    rng = np.random.default_rng(0)
    h = Networks(lambda: novelty.network(1, 2), members=6, lr=1e-2, error=novelty.loss)
    for _ in range(2):
        x, y = novelty.lesson(memory, 400 * 64, 2, repulsion, rng).values()
        h.train(*(np.stack([own] * 6) for own in (x, y)), 64)
    asked = memory.units.standardised(np.array([[[-0.5], [1.0]]] * 6))
    known, edge = np.median(novelty.bonus(h(asked)), 0)
    assert known.max() < 0.05
    assert (edge[1] > 0.6) == stays_new


def test_it_finds_a_treasure_that_dithering_does_not(hasty):
    def found(agent):
        sea = lambda: gymnasium.make("repulsive/DeepSea-v0", size=11)  # noqa: E731
        return (explore(sea, agent, episodes=220, runs=3).returns > 0.9).any(1).sum()

    assert found(QLearning()) >= 2
    assert found(QLearning(curious=False, epsilon=0.3)) == 0


@pytest.mark.parametrize("move", [jump, risky_road])
def test_chance_is_averaged(move):
    agent = explore(lambda: TimeLimit(Toy(move, UNIT), 40), QLearning(), steps=1500).agent
    assert share_of_ones(agent, np.linspace(0, 1, 30)) < 0.1


def test_units_do_not_matter(hasty):
    def actions(stretch, shift, gain):
        def make():
            space = Box(-np.inf, np.inf, (1,), float)
            env = TransformObservation(corridor(), lambda s: np.array([s * stretch + shift]), space)
            return TransformReward(env, lambda reward: gain * reward)

        episodes = explore(make, QLearning(), steps=130).episodes[0]
        return np.concatenate([episode.actions for episode in episodes])

    np.testing.assert_array_equal(actions(1.0, 0, 1), actions(2.0**-20, 2**10, 2.0**30))


def test_a_run_depends_on_no_other(hasty):
    def first_run(other):
        envs = iter([corridor(), other])
        rollouts = explore(envs.__next__, QLearning(), episodes=12, runs=2)
        return rollouts.returns[0].tolist(), rollouts.agent.values(np.eye(6))[0].tolist()

    slow = TransformReward(TimeLimit(Toy(lambda *_: (2, 1, False), Discrete(6)), 30), np.negative)
    assert first_run(corridor(limit=3)) == first_run(slow)


@pytest.mark.parametrize(
    ("space", "encode"),
    [
        (MultiDiscrete([2, 3]), lambda s: np.array(divmod(s, 3))),
        (Tuple([Discrete(6), UNIT]), lambda s: (s, np.ones(1))),
        (Dict(lit=MultiBinary(6), goal=Text(9)), lambda s: {"lit": np.eye(6)[s], "goal": "walk"}),
        (Box(0, 255, (2, 3, 1), np.uint8), lambda s: np.uint8(255 * np.eye(6)[s]).reshape(2, 3, 1)),
    ],
)
def test_observations_of_any_space(space, encode, hasty):
    make = lambda: TransformObservation(corridor(), encode, space)  # noqa: E731
    rollouts = explore(make, QLearning(), steps=400)
    assert greedy_return(make(), rollouts.agent) == 5
    assert len(rollouts.episodes[0][0].observations) == len(rollouts.episodes[0][0].actions) + 1


def test_text_that_changes_is_not_ignored():
    space = Dict(place=Discrete(6), goal=Text(9))
    make = lambda: TransformObservation(corridor(), lambda s: {"place": s, "goal": str(s)}, space)  # noqa: E731
    with pytest.raises(ValueError, match="reads only numbers"):
        explore(make)


class Recurrent(nn.Module):
    """A network that cannot be batched."""

    def __init__(self, inputs, outputs):
        super().__init__()
        self.cell, self.head = nn.GRU(inputs, 16, batch_first=True), nn.Linear(16, outputs)

    def forward(self, x):
        return self.head(self.cell(x[:, None])[0][:, 0])


@pytest.mark.parametrize("network", [Recurrent, lambda i, o: mlp(i, o, dropout=0.1)])
def test_a_network_of_ones_own_and_actions_from_five(network, hasty):
    def make():
        env = gymnasium.wrappers.TransformAction(corridor(), lambda a: a - 5, Discrete(2, start=5))
        return env

    assert greedy_return(make(), explore(make, QLearning(network), steps=600).agent) == 5


def test_it_goes_on_after_a_failure(hasty):
    left = iter(range(450))

    def make():
        return TransformReward(corridor(), lambda reward: reward + 0 * next(left))

    with pytest.raises(StopIteration) as caught:
        explore(make, QLearning(), episodes=999)
    agent = caught.value.rollouts.agent
    assert greedy_return(corridor(), agent) == 5
    more = explore(corridor, agent, steps=5).agent
    assert (more.steps, greedy_return(corridor(), more)) == ([455], 5)


@given(st.lists(st.lists(st.integers(-9, 9), min_size=1, max_size=9), min_size=1, max_size=5))
def test_the_returns_units_are_those_of_a_backward_pass(episodes):
    units = memory_of([[(0, 0, reward) for reward in own] for own in episodes]).units
    returns = []
    for index, rewards in enumerate(episodes):
        ahead = units.mean_return * (index % 2)
        returns += [ahead := reward + 0.9 * ahead for reward in reversed(rewards)]
    assert units.mean_return == pytest.approx(np.mean(returns), abs=1e-9)
    if np.ptp(returns) > 1e-3:
        assert units.return_range == pytest.approx(np.ptp(returns))


def test_memory_is_bounded_and_keeps_the_latest():
    memory = memory_of([[(t, 0, t) for t in range(1000)]], capacity=128)
    assert len(memory.columns["reward"]) == 128
    assert memory.steps["reward"].tolist() == list(range(1000 - memory.count, 1000))
    assert memory.count >= 96


def test_a_rare_pair_is_drawn_as_often_as_a_common_one():
    memory = memory_of([[(1, 0, 0)] + [(0, 0, 0)] * 900])
    drawn = memory.draw(4000, np.random.default_rng(0))
    assert np.mean(drawn == 0) == pytest.approx(0.75 / 2, abs=0.03)  # A quarter are recent.


def test_a_stretch_stops_at_the_end_of_its_episode():
    memory = memory_of([[(0, 0, 0)] * 3, [(0, 0, 0)] * 2])
    real = memory.stretches(np.array([0, 2, 3]), 4)["real"]
    assert real.sum(1).tolist() == [3, 1, 2]


@pytest.mark.parametrize(
    "options", [{"discount": 1}, {"epsilon": 2}, {"lr": 0}, {"capacity": 5}, {"network": mlp(1, 1)}]
)
def test_bad_settings_are_named(options):
    with pytest.raises((ValueError, TypeError), match=next(iter(options))):
        QLearning(**options)


def test_bad_questions_are_refused(hasty):
    with pytest.raises(ValueError, match="no policy yet"):
        QLearning().policy(0)
    with pytest.raises(ValueError, match="must give 6 outputs"):
        explore(corridor, QLearning(lambda inputs, _: mlp(inputs, 2)))
    agent = explore(lambda: Toy(jump, UNIT), QLearning(), steps=3).agent
    for observation, run, problem in (
        ([0, 0], 0, "2 numbers"),
        ([np.nan], 0, "NaN"),
        ([0], 1, "run"),
    ):
        with pytest.raises((ValueError, IndexError), match=problem):
            agent.policy(observation, run)


@pytest.mark.parametrize(("replay", "path"), [(None, "batched"), (True, "replayed")])
def test_replay_declares_users_network_pure(replay, path):
    class Subclass(torch.nn.Linear):
        pass

    agent = QLearning(Subclass, replay=replay)
    agent = explore(lambda: gymnasium.make("CartPole-v1"), agent, steps=100, runs=2).agent
    assert agent.values.training_path.name == path
