import numpy as np
import pytest

from benchmarks import model_free
from repulsive import Episode, QLearning
from repulsive.agents import qlearning


def test_the_contest_runs_the_agent_as_it_ships():
    assert model_free.build(model_free.OURS, 0, steps=100) == QLearning()


@pytest.mark.parametrize(("agent", "knob"), [(model_free.GREEDY, 0.1), (model_free.HEADS, 10)])
def test_the_rivals_can_learn(agent, knob, monkeypatch):
    easy = model_free.Task(lambda run: model_free.deep_sea(3, run), 600, 1, 0.9)
    monkeypatch.setitem(model_free.TASKS, "easy", easy)
    monkeypatch.setattr(qlearning, "_FINAL_ROUNDS", 4)
    rows = model_free.contest("easy", agent, knob, runs=2, steps=600, seed=0)
    assert [row["score"] for row in rows] == pytest.approx([0.99, 0.99])


def test_the_first_goal_is_counted_in_steps():
    episodes = [Episode(None, None, np.array(paid), True) for paid in ([0, 0], [0, 0, 1], [1])]
    task = model_free.TASKS["Deep Sea 10"]
    assert [model_free.first_goal(task, episodes[:n]) for n in (1, 3)] == [None, 5]
