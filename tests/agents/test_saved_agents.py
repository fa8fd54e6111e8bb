import json

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from hypothesis import given
from hypothesis import strategies as st
from toys import cliff

from repulsive import (
    Agent,
    CountedWorld,
    GridStates,
    Learner,
    LearntWorld,
    NumberedStates,
    Optimistic,
    QLearning,
    explore,
    load_agent,
    mlp,
    paper,
)
from repulsive.agents import qlearning
from repulsive.agents.spaces import described, rebuilt
from repulsive.serialization import container


@pytest.fixture(autouse=True)
def hasty(monkeypatch):
    monkeypatch.setattr(qlearning, "_FINAL_ROUNDS", 2)


def blackjack():
    return gymnasium.make("Blackjack-v1")


def on_a_grid():
    learners = {"reward": Optimistic(steps=5), "transition": Learner(steps=5)}
    return Agent(LearntWorld(GridStates(0, 1), **learners))


def with_code():
    return QLearning(lambda inputs, outputs: mlp(inputs, outputs, (4,)), epsilon=lambda step: 0.5)


def actions(agent, make):
    space = make().observation_space
    space.seed(0)
    return [agent.policy(space.sample(), run) for run in (0, 1) for _ in range(30)]


@pytest.mark.parametrize(
    ("make", "new_agent", "needs_code"),
    [
        (blackjack, lambda: None, False),
        (cliff, lambda: Agent(CountedWorld(NumberedStates(48), reward=Optimistic(steps=5))), False),
        (paper.line, on_a_grid, False),
        (paper.line, lambda: paper.line_agent(steps=5), False),
        (lambda: gymnasium.make("CartPole-v1"), lambda: None, False),
        (blackjack, with_code, True),
    ],
)
def test_a_loaded_agent_acts_and_goes_on_like_the_original(make, new_agent, needs_code, tmp_path):
    agent = explore(make, new_agent(), episodes=3, runs=2).agent
    agent.save(tmp_path / "agent")
    loaded = load_agent(tmp_path / "agent", like=new_agent() if needs_code else None)
    assert actions(loaded, make) == actions(agent, make)
    ours, theirs = (explore(make, each, episodes=2) for each in (loaded, agent))
    np.testing.assert_array_equal(ours.returns, theirs.returns)
    assert actions(ours.agent, make) == actions(theirs.agent, make)


def test_an_agent_can_be_saved_while_it_explores(tmp_path):
    def save(agent):
        agent.save(tmp_path / "agent")
        steps.append(load_agent(tmp_path / "agent").steps[0])

    steps = []
    explore(paper.line, QLearning(), episodes=5, callback=save)
    assert steps == [10, 20, 30, 40, 50]


def test_missing_or_wrong_code_is_named(tmp_path):
    explore(blackjack, with_code(), episodes=1).agent.save(tmp_path / "agent")
    with pytest.raises(ValueError, match=r"your own network.*like="):
        load_agent(tmp_path / "agent")
    with pytest.raises(ValueError, match="does not build"):
        load_agent(tmp_path / "agent", like=QLearning(mlp, epsilon=abs))


def test_a_file_can_name_no_other_class(tmp_path):
    container.write(tmp_path / "agent", "Agent", 1, {"agent": ["object", "Trainer", {}, {}]}, {})
    with pytest.raises(ValueError, match="unknown serialized type 'Trainer'"):
        load_agent(tmp_path / "agent")


LEAVES = st.sampled_from(
    [
        Box(-np.inf, 3, (2, 1)),
        Box(0, 255, (), np.uint8),
        Discrete(3, start=-1),
        MultiBinary([2, 2]),
        MultiDiscrete([2, 3], start=[1, 0]),
    ]
)


@given(st.recursive(LEAVES, lambda inner: st.tuples(inner, inner).flatmap(
    lambda two: st.sampled_from([Tuple(two), Dict([("z", two[0]), ("a", two[1])])])
), max_leaves=4))  # fmt: skip
def test_a_space_survives_json(space):
    twin = rebuilt(json.loads(json.dumps(described(space))))
    sample, flatten = space.sample(), gymnasium.spaces.flatten
    assert twin == space
    np.testing.assert_array_equal(flatten(twin, sample), flatten(space, sample))
