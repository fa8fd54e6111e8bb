import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete, MultiDiscrete, Tuple
from gymnasium.wrappers import TimeLimit, TransformObservation, TransformReward
from hypothesis import given
from hypothesis import strategies as st
from toys import Toy, gamble, greedy_return, jump, risky_road, share_of_ones

from repulsive import (
    Agent,
    CountedWorld,
    GridStates,
    Learner,
    NumberedStates,
    Optimistic,
    bimodal_reward,
    explore,
    paper,
)
from repulsive.agents.learners import Lesson
from repulsive.agents.learnt import _with_endings
from repulsive.agents.neighbours import Steps, is_random
from repulsive.agents.planning import Table, value_iteration
from repulsive.agents.tally import Tally

UNIT = Box(0, 1, (1,), float)


def test_planning_on_the_true_line():
    ends = (np.arange(10) + np.arange(-3, 4)[:, None]).clip(0, 9)
    rewards = bimodal_reward(ends / 9)
    tables = [
        Table(paid, np.arange(70), ends.ravel(), np.ones(70))
        for paid in (rewards, rewards * (ends < 5))
    ]
    best, local = value_iteration(tables, 0.99, horizon=10)[:, :, 0].max(1)
    assert (best, local) == pytest.approx((6.97, 5.86), abs=0.005)


@given(st.integers(0, 1000), st.integers(1, 3), st.integers(1, 3))
def test_planning_finds_the_best_of_all_policies(seed, actions, states):
    rng = np.random.default_rng(seed)
    rewards = rng.normal(size=(actions, states))
    moves = rng.dirichlet(np.ones(states + 1), (actions, states))[..., :-1]
    table = Table(rewards, *np.indices((actions * states, states)).reshape(2, -1), moves.ravel())
    values = [
        np.linalg.solve(np.eye(states) - 0.9 * moves[p, range(states)], rewards[p, range(states)])
        for p in np.ndindex((actions,) * states)
    ]
    planned = value_iteration([table], 0.9)[0].max(0)
    np.testing.assert_allclose(planned, np.max(values, 0), atol=0.02)


@pytest.mark.parametrize(("stretch", "gain"), [(1, 1), (1e4, 1e-5)])
def test_the_default_agent_solves_the_line_in_any_units(stretch, gain):
    def make():
        space = Box(7 * stretch, 8 * stretch, (1,), float)
        env = TransformObservation(paper.line(), lambda x: (x.astype(float) + 7) * stretch, space)
        return TransformReward(env, lambda reward: (reward - 3) * gain)

    agent = explore(make, episodes=14, runs=2).agent
    optimum = bimodal_reward(np.array([3, 6] + [7] * 8) / 9).sum()
    for run in range(2):
        assert greedy_return(make(), agent, run) / gain + 30 > (0.98 * optimum)


@pytest.mark.parametrize("observations", [Discrete(4), Box(0, 3, (1,), float)])
@pytest.mark.parametrize(("quitting_ends_it", "best"), [(True, 6), (False, 12)])
def test_termination_differs_from_truncation(observations, quitting_ends_it, best):
    def move(state, action, rng):
        return (state + 1) % 4, 1 + action, bool(action) and quitting_ends_it

    def make():
        return TimeLimit(Toy(move, observations), 6)

    assert greedy_return(make(), explore(make, episodes=16).agent) >= best


def test_random_outcomes_are_averaged():
    def gamble(state, action, rng):
        won = action == 6 and rng.random() < 0.3
        return int(won), 10.0 if won else float(action == 5), True

    rollouts = explore(lambda: Toy(gamble, Discrete(2), Discrete(2, start=5)), episodes=150, runs=8)
    assert [rollouts.agent.policy(0, run) for run in range(8)] == [6] * 8


def test_cliff_walking():
    agent = explore(lambda: gymnasium.make("CliffWalking-v1"), episodes=8).agent
    assert greedy_return(TimeLimit(gymnasium.make("CliffWalking-v1"), 50), agent) == -13


@pytest.mark.parametrize(
    "observations", [Box(-100, 100, (1,), float), Box(0, 1, (1,), float), Box(-200, 200, (1,), int)]
)
def test_a_final_prize_is_taken(observations):
    def walk(state, action, rng):
        state = max(state + 2 * action - 1, -3)
        return state, 100 if state == 8 else -1, state == 8

    def make():
        return TimeLimit(Toy(walk, observations), 30)

    assert greedy_return(make(), explore(make, episodes=15).agent) == 93


def test_a_goal_is_not_reached_from_afar_by_an_action_that_was_tried_only_there():
    starts = np.r_[np.linspace(-2, 1.5, 36), 1.52, 1.54, -2][:, None]
    actions = np.r_[np.zeros(37, int), 1, 1]
    arrivals, space = starts + 0.1, GridStates([0], [1])
    steps = Steps(starts, actions, -np.ones(39), arrivals, arrivals[:, 0] > 1.55, np.ones(39, int))
    ends = np.tile(space.points + 0.1, (2, 1))
    table = _with_endings(-np.ones((2, len(space))), ends, steps, space)
    goes_on = np.bincount(table.pairs, table.chances) > 0
    assert goes_on[ends[:, 0] < 1.5].all()
    assert not goes_on[ends[:, 0] > 1.6].any()


def test_an_unregistered_time_limit_is_learnt():
    def move(state, action, rng):  # Staying pays 1. The far end pays 3, but only for two steps.
        state = min(state + action, 11)
        return state, {0: 1, 11: 3}.get(state, 0), False

    def make():
        return TimeLimit(Toy(move, Discrete(12)), 12)

    assert greedy_return(make(), explore(make, episodes=60).agent) == 12


@pytest.mark.parametrize(
    "space", [MultiDiscrete([3, 4], start=[-1, 0]), Tuple([Discrete(3, start=-1), Discrete(4)])]
)
def test_observations_with_several_parts_are_counted(space):
    def move(state, action, rng):
        return int(rng.integers(12)), float(action == (state % 5 < 2)), False

    def make():
        env = TimeLimit(Toy(move, Discrete(12)), 30)
        return TransformObservation(env, lambda state: (state // 4 - 1, state % 4), space)

    assert greedy_return(make(), explore(make, episodes=12).agent) == 30


@pytest.mark.parametrize(
    ("move", "places", "episodes", "best"),
    [
        (jump, (0, 1), 8, 0),
        (risky_road, (0, 1), 15, 0),
        (gamble(0.7, 1, -10), (0.5, 0.6), 40, 0),
        (gamble(0.4, 10, -1), (0.5, 0.6), 40, 1),
    ],
)
def test_chance_among_real_numbers_is_averaged(move, places, episodes, best):
    agent = explore(lambda: TimeLimit(Toy(move, UNIT), 40), episodes=episodes, runs=3).agent
    shares = [share_of_ones(agent, np.linspace(*places, 30), run) for run in range(3)]
    assert np.mean(shares) == pytest.approx(best, abs=0.1)


@given(st.integers(0, 1000))
def test_noise_is_told_from_curves_and_cliffs(seed):
    (starts, noise), ones = np.random.default_rng(seed).random((2, 400, 1)), np.ones(400, int)
    steps = Steps(starts, ones, np.sin(9 * starts[:, 0]), starts + 0.1, starts[:, 0] > 0.5, ones)
    assert not is_random(steps)
    assert is_random(steps._replace(arrivals=starts + 0.01 * noise))
    assert is_random(steps._replace(rewards=steps.rewards + noise[:, 0]))
    assert is_random(steps._replace(terminated=noise[:, 0] < 0.2))


@given(st.lists(st.floats(-9, 9), min_size=1, max_size=30))
def test_a_tally_keeps_noisy_rewards_as_one_outcome(rewards):
    tally = Tally()
    for reward in rewards:
        tally.add(3, 4, False, reward)
    expected = [3, 4, 0, len(rewards), np.mean(rewards), len(rewards) * np.var(rewards)]
    np.testing.assert_allclose(np.ravel(tally.outcomes()), expected, atol=1e-9)


def test_a_rare_prize_is_found():
    def lottery(state, action, rng):
        return 0, 10.0 * (rng.random() < 0.15) if action else 0.1, True

    agent = explore(lambda: Toy(lottery, Discrete(1)), runs=20).agent
    assert sum(agent.policy(0, run) for run in range(20)) >= 18


@pytest.mark.parametrize(("prize", "walks"), [(1.2, 1), (0.9, 0)])
def test_a_far_prize_keeps_its_worth(prize, walks):
    def move(state, action, rng):
        quits = not state and not action
        return (0, 1, True) if quits else (state + 1, prize * (state == 299), state == 299)

    assert explore(lambda: Toy(move, Discrete(301)), episodes=4).agent.policy(0) == walks


def test_repulsion_alone_makes_a_bonus_away_from_the_data():
    x = np.linspace(-2, -1, 8)[:, None]
    lesson = Lesson.of([(x, x, np.ones(8))] * 6, [np.vstack([x, x + 3])])
    plain = Learner().answer(lesson, 0, True)
    pushed, still = (Optimistic(strength=s).answer(lesson, 0, True) - plain for s in (1.5, 0))
    assert pushed[:, :8].max() < 0.1
    assert pushed[:, 8:].mean() > 0.5 > 4 * still[:, 8:].mean()


def test_imagined_rewards_steer_a_counting_agent():
    class Hopes(Learner):
        def answer(self, lesson, seed, exploring):
            return 9.0 * lesson.queries[..., -1:].numpy()  # The last action's code.

    def make():
        return Toy(lambda *_: (0, 1, True), Discrete(1), Discrete(30))

    agent = Agent(CountedWorld(NumberedStates(1), reward=Hopes()))
    actions = explore(make, agent, episodes=2, runs=5).each(lambda episode: episode.actions[0])
    assert (actions == 29).any(1).all()
