"""The models in ``fixtures/0.2.0``: how each was trained, and what is recorded of it.

The files depend on the networks and inputs here, so add cases rather than edit them.
"""

import random
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium
import numpy as np
import pandas as pd
import torch
from gymnasium import spaces
from torch import nn
from torch.nn import functional as F

import repulsive as rp

FIXTURES = Path(__file__).parents[1] / "fixtures"
RELEASE_DIRECTORY = FIXTURES / "0.2.0"


class Case(NamedTuple):
    train: Callable[[], Any]
    load: Callable[[Path], Any]
    predict: Callable[[Any], dict[str, Any]]
    make_env: Callable[[], gymnasium.Env] | None = None


def make_inputs(row_count, column_count):
    return torch.arange(row_count * column_count).mul(1.3).sin().view(row_count, column_count)


def predict_members(ensemble, x):
    with torch.no_grad():
        return torch.stack([ensemble.member(index)(x) for index in range(len(ensemble))])


# Ensembles

X = make_inputs(12, 2)
Y = X[:, :1] * X[:, 1:]
TOKENS = torch.arange(36).view(12, 3) % 7
FRAME = pd.DataFrame(X.numpy(), columns=["a", "b"])
make_mlp = partial(rp.mlp, 2, 1, (4,))
make_prior = partial(rp.mlp, 2, 1, (3, 3))
unseeded_rng = np.random.default_rng()
backbone = nn.Linear(2, 3).requires_grad_(False)


class LooseAttributes(nn.Module):
    """Its width, and four values that ``forward`` reads, are missing from its ``state_dict``."""

    def __init__(self):
        super().__init__()
        self.layers = rp.mlp(2, 1, (random.randrange(2, 9),))
        self.gain = torch.tensor(unseeded_rng.normal())
        self.shift = unseeded_rng.normal(size=1)
        self.offset = float(unseeded_rng.normal())
        self.register_buffer("tilt", torch.tensor(unseeded_rng.normal()), persistent=False)

    def forward(self, x):
        return self.layers(x * self.gain + self.tilt) + self.shift.item() + self.offset


class ShapedOutput(nn.Module):
    def __init__(self, *shape):
        super().__init__()
        self.layers, self.shape = rp.mlp(2, int(np.prod(shape)), (4,)), shape

    def forward(self, x):
        return self.layers(x).reshape(len(x), *self.shape)


class AlwaysDropout(nn.Module):
    def __init__(self):
        super().__init__()
        self.hidden, self.output = nn.Linear(2, 8), nn.Linear(8, 1)

    def forward(self, x):
        return self.output(F.dropout(self.hidden(x), 0.5, training=True))


def make_embedding():
    return nn.Sequential(nn.Embedding(7, 2), nn.Flatten(), nn.Linear(6, 1))


def make_on_backbone():
    return nn.Sequential(backbone, nn.Tanh(), nn.Linear(3, 1))


def make_lazy():
    return nn.Sequential(nn.LazyLinear(3), nn.BatchNorm1d(3), nn.Linear(3, 1))


def train_stepwise():
    trainer = rp.Trainer(make_mlp, rp.Anchored(rows=12), members=2, lr=0.05)
    for rows in torch.arange(12).split(4):
        trainer.step(X[rows], Y[rows])
    return trainer.ensemble


def record_history(ensemble):
    draws = {f"draws/{name}": values for name, values in ensemble.draws.items()}
    return draws | {"error": ensemble.history.error, "penalty": ensemble.history.penalty}


def define_ensemble(make, method=None, *, x=X, y=Y, make_prior=None, **options):
    def predict(ensemble):
        members = predict_members(ensemble, x)
        # Release 0.2.0 reshaped any other output to (rows, outputs).
        stacked = {"ensemble": ensemble(x)} if members.ndim == 3 else {}
        return {"members": members} | stacked | record_history(ensemble)

    return Case(
        partial(rp.fit, make, x, y, method, members=2, steps=3, lr=0.05, **options),
        partial(rp.Ensemble.load, make=make, make_prior=make_prior),
        predict,
    )


ENSEMBLES = {
    "plain": define_ensemble(make_mlp),
    "repulsive": define_ensemble(
        make_mlp, rp.Repulsive(lambda x: x[:, :1], rp.NearData(1), n_points=3, bandwidth=0.5)
    ),
    "bootstrap": define_ensemble(make_mlp, rp.Bootstrap()),
    "anchored": define_ensemble(make_mlp, rp.Anchored(prior_variance=0.5)),
    "prior": define_ensemble(make_mlp, rp.RandomizedPrior([1.0, 2.0])),
    "prior_with_make": define_ensemble(
        make_mlp, rp.RandomizedPrior(make=make_prior), make_prior=make_prior
    ),
    "fixed_dropout": define_ensemble(partial(make_mlp, dropout=0.5, fixed_mask=True)),
    "lazy_float64": define_ensemble(make_lazy, x=X.double(), dtype=torch.float64),
    "data_frame": define_ensemble(make_mlp, x=FRAME)._replace(
        predict=lambda ensemble: {"reordered": ensemble(FRAME[["b", "a"]])}
    ),
    "embedding": define_ensemble(make_embedding, x=TOKENS),
    "loose_attributes": define_ensemble(LooseAttributes),
    "loose_attributes_prior": define_ensemble(LooseAttributes, rp.RandomizedPrior()),
    "vector_output": define_ensemble(ShapedOutput, y=Y[:, 0]),
    "matrix_output": define_ensemble(
        partial(ShapedOutput, 2, 3), y=make_inputs(12, 6).view(12, 2, 3)
    ),
    "always_dropout": define_ensemble(AlwaysDropout)._replace(
        predict=lambda ensemble: dict(ensemble.member(1).state_dict())
    ),
    "shared_backbone": define_ensemble(make_on_backbone),
    "trainer": define_ensemble(make_mlp)._replace(train=train_stepwise),
}


# Estimators

VERSION_1_ROWS = pd.DataFrame({"dose": [0.0, 0.5, 3.0], "âge": [20, 40, 90]})
MIXED_ROWS = pd.DataFrame(
    {
        "dose": [0.0, None, 30.0],
        "town": ["t1", "unseen", "t39"],
        "day": ["2024-02-01", None, "2031-01-01"],
    }
)


def train_regressor():
    rng, index = np.random.default_rng(0), np.arange(160)
    days = (np.datetime64("2024-01-01") + index).astype(str)
    towns = [f"t{number}" for number in index % 40]
    table = pd.DataFrame({"dose": rng.exponential(size=160), "town": towns, "day": days})
    y = np.c_[np.exp(table.dose.clip(0, 3) + rng.normal(size=160) / 3), rng.normal(size=160)]
    model = rp.RepulsiveRegressor(4, repulsion=1, hidden=(4,), steps=30, random_state=0)
    return model.fit(table, y)


def train_linear_regressor():
    model = rp.RepulsiveRegressor(2, hidden=(), steps=10, random_state=0)
    return model.fit(X.numpy(), Y[:, 0].numpy())


def predict_regressor(model, x):
    return {
        "mean_and_std": model.predict(x, return_std=True),
        "std_parts": model.predict_std_parts(x),
        "interval": model.predict_interval(x, 0.8),
        "members": model.predict_members(x),
        "noise_std": model.noise_std_,
    }


def train_classifier():
    def sample_table(row_count, novel_fraction):
        labels, x = rng.integers(2, size=row_count), rng.normal(size=(row_count, 6))
        x[:, 0] += 4 * labels
        x[rng.random(row_count) < novel_fraction, 1] += 3
        return build_table(x), np.array(["cat", "dog"])[labels]

    rng = np.random.default_rng(0)
    model = rp.RepulsiveClassifier(2, hidden=(4,), steps=100, random_state=0)
    return model.fit(*sample_table(500, 0), unlabelled=sample_table(500, 0.4)[0])


def build_table(x):
    table = pd.DataFrame(x[:, :-1], columns=list("abcde"))
    return table.assign(sign=np.where(x[:, -1] > 0, "plus", "minus"))


def predict_classifier(model):
    table = build_table(3 * make_inputs(4, 6).numpy()).assign(c=[0.0, None, 1.0, 2.0])
    return {
        "is_dog": model.predict(table) == "dog",
        "probabilities": model.predict_proba(table),
        "novelty": model.novelty(table),
        "is_novel": model.is_novel(table),
        "repulsion": model.repulsion_,
    }


ESTIMATORS = {
    "regressor": Case(
        train_regressor, rp.RepulsiveRegressor.load, partial(predict_regressor, x=MIXED_ROWS)
    ),
    "regressor_linear": Case(
        train_linear_regressor,
        rp.RepulsiveRegressor.load,
        partial(predict_regressor, x=2 * X[:3].numpy()),
    ),
    "regressor_from_version_1": Case(
        partial(rp.RepulsiveRegressor.load, FIXTURES / "version_1.safetensors"),
        rp.RepulsiveRegressor.load,
        partial(predict_regressor, x=VERSION_1_ROWS),
    ),
    "classifier": Case(train_classifier, rp.RepulsiveClassifier.load, predict_classifier),
}


# Agents


class Cycle(gymnasium.Env):
    """Four states in a cycle. The action is the stride, and ``observe`` encodes a state."""

    def __init__(self, observation_space, observe):
        self.observation_space, self.observe = observation_space, observe
        self.action_space = spaces.Discrete(2, start=1)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = self.step_count = 0
        return self.observe(0), {}

    def step(self, action):
        self.state, self.step_count = (self.state + action) % 4, self.step_count + 1
        return self.observe(self.state), self.state / 3, False, self.step_count == 5, {}


def observe_every_space(state):
    return {
        "box": np.full((2, 1), state, np.float32),
        "pixel": np.array([state], np.uint8),
        "tuple": (state - 1, np.array([state % 2, state // 2], np.int8)),
        "multi": np.array([1 + state % 2, state // 2]),
        "mission": "go",
    }


EVERY_SPACE = spaces.Dict(
    box=spaces.Box(-np.inf, 3, (2, 1)),
    pixel=spaces.Box(0, 255, (1,), np.uint8),
    tuple=spaces.Tuple([spaces.Discrete(4, start=-1), spaces.MultiBinary(2)]),
    multi=spaces.MultiDiscrete([2, 3], start=[1, 0]),
    mission=spaces.Text(5),
)
make_discrete_env = partial(Cycle, spaces.Discrete(4), int)
make_box_env = partial(Cycle, spaces.Box(0, 1, (1,)), lambda state: np.float32([state / 3]))
make_tuple_env = partial(Cycle, spaces.Tuple([spaces.Discrete(2)] * 2), lambda s: divmod(s, 2))
make_dict_env = partial(Cycle, EVERY_SPACE, observe_every_space)


def make_counted_agent(method):
    reward = rp.Optimistic(partial(rp.mlp, 6, 1, (3,)), steps=3, method=method)
    return rp.Agent(rp.CountedWorld(rp.NumberedStates(4), reward=reward), discount=0.9)


def make_sampled_agent():
    reward = rp.Sampled(
        partial(rp.mlp, 4, 1, (3,)), steps=3, method=lambda *_: rp.RandomizedPrior(), rescale=True
    )
    transition = rp.Sampled(partial(rp.mlp, 3, 1, (3,)), steps=3)
    states = rp.ListedStates(np.arange(4) / 3, standardise=False)
    world = rp.LearntWorld(states, reward=reward, transition=transition)
    return rp.Agent(world, epsilon=lambda episode: 0.5)


def make_grid_agent():
    learners = {"reward": rp.Optimistic(steps=3), "transition": rp.Learner(steps=3)}
    return rp.Agent(rp.LearntWorld(rp.GridStates(0, np.inf), **learners), horizon=5)


def make_psrl(bandwidth):
    states, points = rp.ListedStates(np.arange(4) / 3), np.linspace(0, 1, 5)
    return rp.PSRL(states, points, bandwidth=bandwidth, steps=3, action_codes=[[-1.0], [1.0]])


def make_q_learning():
    return rp.QLearning(partial(rp.mlp, hidden=(4,)), epsilon=lambda step: 0.5, capacity=200)


def get_ensembles(agent):
    if isinstance(agent, rp.QLearning):
        return {"values": agent.values, "novelty": agent.novelty}
    if isinstance(agent, rp.PSRL):
        return agent.networks
    learners = {name: getattr(agent.world, name, None) for name in ("reward", "transition")}
    return {name: learner.ensemble for name, learner in learners.items() if learner}


def define_agent(make_env, make_agent, *, needs_code=False, runs=1):
    def train():
        return rp.explore(make_env, make_agent(), episodes=3, runs=runs).agent

    def predict(agent):
        observations = [make_env().observe(state) for state in range(4)]
        record = {"policy": [[agent.policy(o, run) for o in observations] for run in range(runs)]}
        if not isinstance(agent, rp.QLearning):
            record["planned_values"] = agent.values
        for name, ensemble in get_ensembles(agent).items():
            column_count = next(ensemble.member(0).parameters()).shape[1]
            record[name] = predict_members(ensemble, make_inputs(3, column_count))
        return record

    def load(path):
        return rp.load_agent(path, like=make_agent() if needs_code else None)

    return Case(train, load, predict, make_env)


def define_counted_agent(method):
    make_agent = partial(make_counted_agent, method)
    return define_agent(make_discrete_env, make_agent, needs_code=True, runs=2)


AGENTS = {
    "tuple_space": define_agent(make_tuple_env, lambda: None, runs=2),
    "grid": define_agent(make_box_env, make_grid_agent),
    "sampled": define_agent(make_box_env, make_sampled_agent, needs_code=True, runs=2),
    "bootstrap": define_counted_agent(rp.Bootstrap()),
    "anchored": define_counted_agent(
        rp.Anchored(
            np.array([0.1, 0.2]), dict.fromkeys(["0.weight", "0.bias", "2.weight", "2.bias"], 0.5)
        )
    ),
    "prior": define_counted_agent(rp.RandomizedPrior((1.0, 2.0))),
    "prior_with_make": define_counted_agent(rp.RandomizedPrior(make=partial(rp.mlp, 6, 1, (2,)))),
    "repulsive": define_counted_agent(rp.Repulsive(lambda x: x[:, :1], rp.InBox(0, 1))),
    "psrl_uniform": define_agent(make_box_env, partial(make_psrl, rp.Uniform(0.1, 0.3))),
    "psrl_log_uniform": define_agent(make_box_env, partial(make_psrl, rp.LogUniform(0.1, 0.3))),
    "q_learning": define_agent(make_box_env, rp.QLearning),
    "q_learning_every_space": define_agent(make_dict_env, make_q_learning, needs_code=True, runs=2),
}

CASES = {
    **{f"ensemble_{name}": case for name, case in ENSEMBLES.items()},
    **ESTIMATORS,
    **{f"agent_{name}": case for name, case in AGENTS.items()},
}
