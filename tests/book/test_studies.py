import copy

import joblib
import numpy as np
import pandas as pd
import pytest
import torch
from distributed import Client
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import ConstantKernel, Matern, WhiteKernel

from benchmarks import choices, exploration, study
from benchmarks.gp import gp_predict
from benchmarks.landscapes import STEPS, Landscape
from repulsive import explore, fit, mlp, paper


def test_an_interrupted_study_goes_on_where_it_stopped(tmp_path):
    calls = []

    def square(n):
        calls.append(n)
        if len(calls) == 3:
            raise KeyboardInterrupt
        return [{"square": n * n}]

    jobs = [{"n": n} for n in range(4)]
    with pytest.raises(KeyboardInterrupt):
        study.run("squares", square, jobs, {"seed": 5}, tmp_path)
    with (tmp_path / "squares.partial.jsonl").open("a") as journal:
        journal.write('\n["half a li')
    rows = study.run("squares", square, jobs, {"seed": 5}, tmp_path)
    assert (calls, list(rows.square)) == ([0, 1, 2, 2, 3], [0, 1, 4, 9])
    assert rows.attrs["settings"]["seed"] == 5


def test_a_partial_rerun_keeps_the_other_rows(tmp_path):
    def run(version, methods, only=()):
        jobs = [{"method": method, "batch": [n]} for method in methods for n in (1, 2)]
        work = lambda method, batch: [{"n": batch[0], "version": version}]  # noqa: E731
        return study.run("partial", work, jobs, {}, tmp_path, only)

    run("old", ["kept", "named", "dropped"])
    rows = run("new", ["kept", "named", "added"], only=["named"])
    assert rows.groupby("method").version.agg(list).to_dict() == {
        "kept": ["old", "old"],
        "named": ["new", "new"],
        "added": ["new", "new"],
    }
    assert set(run("newest", ["kept"]).version) == {"newest"}


def test_the_follow_ups_anchoring_is_its_formula():
    x, y = (torch.tensor(values)[:, None] for values in paper.ten_points())
    torch.manual_seed(0)
    start = mlp(1, 1, (8, 8)).double()
    method = paper.MeanAnchored(0.1)
    fitted = fit(lambda: copy.deepcopy(start), x, y, method, members=1, steps=50)

    network = copy.deepcopy(start)
    optimiser = torch.optim.Adam(network.parameters())
    for _ in range(50):
        pairs = zip(network.parameters(), start.parameters(), [1, 1, 8, 8, 8, 8], strict=True)
        pull = sum(3 * fan_in * ((w - anchor.detach()) ** 2).mean() for w, anchor, fan_in in pairs)
        optimiser.zero_grad()
        (((network(x) - y) ** 2).mean() + 0.1 * pull / len(x)).backward()
        optimiser.step()
    torch.testing.assert_close(fitted(x)[0], network(x).detach())


def test_a_dask_cluster_gives_the_serial_results(tmp_path):
    job = {"task": "line", "agent": "repulsion", "knob": 0.3, "runs": 2, "episodes": 3}
    jobs = [job | {"seed": seed} for seed in range(2)]
    serial = study.run("serial", exploration.contest, jobs, {}, tmp_path)
    cluster = {"n_workers": 2, "threads_per_worker": 1, "host": "127.0.0.1"}
    with Client(dashboard_address=None, **cluster), joblib.parallel_config("dask", n_jobs=-1):
        spread = study.run("spread", exploration.contest, jobs, {}, tmp_path)
    pd.testing.assert_frame_equal(spread, serial)
    assert serial.returns[0] != serial.returns[2]


def test_our_gp_is_scikit_learns():
    rng = np.random.default_rng(0)
    x, new = rng.normal(size=(2, 60, 2))
    y = np.sin(2 * x[:, 0]) + x[:, 1] ** 2 / 3 + 0.1 * rng.normal(size=60)
    kernel = ConstantKernel() * Matern([1, 1], nu=2.5) + WhiteKernel(0.1)
    expected = GaussianProcessRegressor(kernel).fit(x, y).predict(new, return_std=True)
    np.testing.assert_allclose(gp_predict(x, y, new), expected, atol=0.01)


@pytest.mark.parametrize("dimensions", [1, 2])
def test_a_landscapes_best_return_is_that_of_a_forward_search(dimensions):
    env = Landscape(dimensions, seed=4)
    best = {(0,) * dimensions: 0}
    for _ in range(STEPS):
        before, best = best, {}
        for cell, total in before.items():
            for action in range(env.action_space.n):
                env.cell = np.array(cell)
                reward = env.step(action)[1]
                best[tuple(env.cell)] = max(best.get(tuple(env.cell), 0), total + reward)
    assert env.best_return() == pytest.approx(max(best.values()))


@pytest.mark.parametrize(
    ("task", "agent"), [("landscape 2D", exploration.OURS), ("deep sea 7", "R-max")]
)
def test_the_contest_runs_the_default_agents(task, agent):
    episodes = 3 if agent == exploration.OURS else 60
    rows = exploration.contest(task, agent, 0, runs=2, episodes=episodes, seed=0)
    envs = iter(exploration.TASKS[task](2, 0).envs)
    default = explore(envs.__next__, episodes=episodes, runs=2, max_steps=STEPS)
    np.testing.assert_allclose([row["returns"] for row in rows], default.returns, atol=1e-3)


def test_the_chance_of_a_lucky_start_is_that_of_random_walks():
    env, rng = paper.line().unwrapped, np.random.default_rng(0)

    def walk():
        env.reset()
        return any(env.step(action)[1] > 0.79 for action in rng.integers(7, size=10))

    lucky = np.mean([walk() for _ in range(4000)])
    assert choices.chance_of_a_lucky_start() == pytest.approx(lucky, abs=0.02)
