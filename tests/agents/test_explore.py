import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete, Tuple
from gymnasium.wrappers import TimeLimit
from toys import Toy, cliff, greedy_return

from repulsive import Agent, QLearning, explore, paper


class Scribe:
    """An agent of a user's own, which always takes action 1 and writes down what it is told."""

    def __init__(self, episodic):
        self.episodic, self.notes = episodic, []

    def start(self, task):
        self.task = task

    def act(self, observations):
        return dict.fromkeys(observations, 1)

    def observe(self, steps):
        self.notes.append({run: step.number for run, step in steps.items()})

    def learn(self, exploring):
        self.notes.append(exploring)


def walks(*lengths):
    envs = [Toy(lambda s, a, rng, n=n: (s + a, 1, s + a == n), Discrete(9999)) for n in lengths]
    return iter(envs).__next__


@pytest.mark.parametrize(
    ("episodic", "notes"),
    [
        (True, [{0: 1, 1: 1}, {1: 2}, True, {0: 1, 1: 1}, {1: 2}, False]),
        (False, [{0: 1, 1: 1}, {0: 1, 1: 2}, True, {1: 1}, {1: 2}, False]),
    ],
)
def test_an_agent_of_ones_own_is_told_everything(episodic, notes):
    rollouts = explore(walks(1, 2), Scribe(episodic), episodes=2, runs=2)
    assert rollouts.agent.notes == notes
    assert rollouts.returns.tolist() == [[1, 1], [2, 2]]


@pytest.mark.parametrize("episodic", [True, False])
def test_a_budget_of_steps_is_spent_exactly(episodic):
    rollouts = explore(walks(2, 3), Scribe(episodic), steps=7, runs=2)
    lengths = [[len(episode.actions) for episode in run] for run in rollouts.episodes]
    assert lengths == [[2, 2, 2, 1], [3, 3, 1]]
    assert [note for note in rollouts.agent.notes if note is False] == [False]


def test_only_the_default_budget_grows_to_what_an_agent_needs():
    agent = Scribe(False)
    agent.fewest_steps = 200
    played = [
        explore(walks(n), agent, episodes=e).returns.size
        for n, e in [(3, None), (9, None), (3, 50)]
    ]
    assert played == [67, 50, 50]


@pytest.mark.parametrize("agent", [None, paper.line_agent(steps=30, epsilon=0.1)])
def test_a_run_depends_on_no_other(agent):
    def first_run(others):
        envs = iter([paper.line(), *others])
        rollouts = explore(envs.__next__, agent, episodes=4, runs=1 + len(others), seed=3)
        return rollouts.each(lambda episode: episode.actions)[0]

    strange = gymnasium.make("repulsive/Line-v0", reward=lambda x: -50 * x, max_episode_steps=10)
    np.testing.assert_array_equal(first_run([paper.line()]), first_run([strange]))


def test_only_an_environment_that_seems_endless_is_cut():
    with pytest.warns(UserWarning, match="max_steps"):
        rollouts = explore(walks(1500, -1), Scribe(True), episodes=2, runs=2)
    assert rollouts.returns.tolist() == [[1500, 1500], [10_000, 1000]]


@pytest.mark.parametrize(
    ("observations", "actions", "kind"),
    [
        (Discrete(10), 2, Agent),
        (Tuple([Discrete(3), Discrete(4)]), 2, Agent),
        (Box(0, 1, (2,)), 2, Agent),
        (Box(0, 1, (4,)), 2, QLearning),
        (Box(0, 255, (9, 9, 3), np.uint8), 2, QLearning),
        (MultiDiscrete([2] * 99), 2, QLearning),
        (Discrete(5000), 50, QLearning),
        (Dict(place=Box(0, 1, (1,))), 2, QLearning),
    ],
)
def test_the_default_agent_suits_the_spaces(observations, actions, kind):
    class Broken(Toy):
        def reset(self, seed):
            raise OSError

    with pytest.raises(OSError) as caught:
        explore(lambda: Broken(None, observations, Discrete(actions)))
    assert type(caught.value.rollouts.agent) is kind


@pytest.mark.parametrize(
    ("observations", "actions", "advice"),
    [
        (Discrete(3), Box(0, 1, (1,)), "DiscretizeAction"),
        (Discrete(3), MultiDiscrete([2, 2]), "supports Discrete actions"),
        (Discrete(10**12), Discrete(2), "too many"),
        (Discrete(3), Discrete(10**9), "too many"),
        (gymnasium.spaces.Text(5), Discrete(2), "no numbers"),
    ],
)
def test_other_spaces_are_refused_before_any_step(observations, actions, advice):
    with pytest.raises(ValueError, match=advice):
        explore(lambda: Toy(None, observations, actions))


def test_a_bad_environment_is_named():
    with pytest.raises(ValueError, match="NaN"):
        explore(lambda: Toy(lambda *_: (0, np.nan, False), Discrete(1)))
    env = paper.line()
    with pytest.raises(ValueError, match="same environment"):
        explore(lambda: env, runs=2)


@pytest.mark.parametrize("agent", [QLearning, "QLearning"])
def test_what_is_no_agent_is_refused(agent):
    with pytest.raises(TypeError, match="AgentProtocol"):
        explore(cliff, agent)


@pytest.mark.parametrize(("make", "episodes"), [(cliff, 12), (paper.line, 14)])
def test_a_trained_agent_goes_on_from_what_it_knows(make, episodes):
    trained = explore(make, episodes=episodes, runs=2).agent
    more = explore(make, trained, episodes=1)
    assert more.returns.shape == (2, 1)
    assert (trained.episode, more.agent.episode) == (episodes, episodes + 1)
    for run in range(2):
        before = greedy_return(make(), trained, run)
        assert greedy_return(make(), more.agent, run) >= before - 0.02 * abs(before)


def test_a_trained_agent_refuses_other_spaces_and_runs():
    trained = explore(cliff, episodes=1).agent
    for make, runs in (paper.line, 1), (cliff, 2):
        with pytest.raises(ValueError, match="cannot go on"):
            explore(make, trained, runs=runs)


@pytest.mark.parametrize("failure", [OSError, KeyboardInterrupt])
@pytest.mark.parametrize(("steps", "finished"), [(2, [0, 0]), (89, [9, 8])])
def test_a_failure_loses_nothing(failure, steps, finished):
    left = iter(range(steps))

    def move(state, action, rng):
        if next(left, None) is None:
            raise failure
        return action, action, False

    with pytest.raises(failure) as caught:
        explore(lambda: TimeLimit(Toy(move, Discrete(2)), 5), runs=2)
    rollouts = caught.value.rollouts
    assert list(map(len, rollouts.episodes)) == finished
    assert rollouts.returns.shape == (2, min(finished))
    left = iter(range(999))
    agent = explore(lambda: TimeLimit(Toy(move, Discrete(2)), 5), rollouts.agent, episodes=4).agent
    assert (agent.episode, agent.policy(0, run=1)) == (min(finished) + 4, 1)


def test_going_on_meets_new_episodes():
    def make():
        return TimeLimit(Toy(lambda s, a, rng: (0, rng.random(), False), Discrete(1)), 3)

    first = explore(make, Scribe(True), episodes=1)
    second = explore(make, first.agent, episodes=1)
    assert len({first.returns[0, 0], second.returns[0, 0]}) == 2
    assert explore(make, first.agent, episodes=1).returns == second.returns
