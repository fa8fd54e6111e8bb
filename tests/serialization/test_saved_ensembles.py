"""``Ensemble.save`` and ``Ensemble.load``."""

import random
from functools import partial

import numpy as np
import pytest
import torch
from oracle import assert_same_state
from torch import nn
from torch.nn import functional as F

from repulsive import (
    Anchored,
    Bootstrap,
    Ensemble,
    NearData,
    RandomizedPrior,
    Repulsive,
    Trainer,
    fit,
    mlp,
)

METHODS = [Bootstrap(), Anchored(), RandomizedPrior(), Repulsive(lambda x: x[:, :1], NearData(1))]
make = partial(mlp, 2, 1, (4,))
external_rng = np.random.default_rng(0)


class UnregisteredState(nn.Module):
    """Much of it is missing from its ``state_dict``."""

    def __init__(self, activation=torch.tanh):
        super().__init__()
        self.net, self.activation = mlp(2, 1, (random.randrange(2, 9),)), activation
        self.gain, self.shift, self.call_count = (
            torch.tensor(external_rng.normal()),
            external_rng.normal(size=1),
            0,
        )
        self.register_buffer("offset", torch.tensor(external_rng.normal()), persistent=False)

    def forward(self, x):
        self.call_count += self.training
        return (
            self.activation(self.net(x * self.gain + self.offset))
            + self.call_count
            + self.shift.item()
        )


@pytest.mark.parametrize("dtype", [None, torch.float64, torch.bfloat16])
@pytest.mark.parametrize(
    "make",
    [
        partial(make, dropout=0.5, fixed_mask=True),
        lambda: nn.Sequential(nn.LazyLinear(3), nn.BatchNorm1d(3), nn.Linear(3, 1)),
        UnregisteredState,
    ],
)
@pytest.mark.filterwarnings("ignore::repulsive.IdleWarning")
def test_loaded_ensemble_equals_saved_ensemble(rows, tmp_path, make, dtype):
    saved = fit(make, *rows, METHODS, members=3, steps=4, dtype=dtype)
    saved.save(tmp_path / "file")
    state = torch.get_rng_state()
    loaded = Ensemble.load(tmp_path / "file", make)
    assert torch.equal(torch.get_rng_state(), state)
    assert torch.equal(loaded(rows[0]), saved(rows[0]))
    torch.testing.assert_close(
        (loaded.draws, vars(loaded.history)), (saved.draws, vars(saved.history))
    )
    assert (loaded.training, loaded.training_path) == (False, saved.training_path)
    further = (fit(start, *rows, METHODS, steps=3, batch_size=6) for start in (saved, loaded))
    assert_same_state(*further, 0)


def test_saving_does_not_modify_trainer(rows, tmp_path):
    trainer = Trainer(make, members=2)
    for _ in range(7):
        trainer.ensemble.save(tmp_path / "file")
        expected = trainer.ensemble(rows[0])
        trainer.step(*rows)
    assert torch.equal(Ensemble.load(tmp_path / "file", make)(rows[0]), expected)
    assert trainer.ensemble.training_path.name == "replayed"


@pytest.mark.parametrize(
    ("make", "other_make", "message"),
    [
        (make, partial(mlp, 2, 1, (5,)), "size mismatch"),
        (make, partial(mlp, 2, 1, (4, 4)), "layer '3'"),
        (make, partial(make, activation=nn.Tanh), "Tanh, not ReLU"),
        (UnregisteredState, partial(UnregisteredState, torch.relu), "another function"),
        (
            *(partial(UnregisteredState, partial(F.dropout, p=p)) for p in (0.1, 0.5)),
            "another function",
        ),
        (*(partial(make, activation=partial(nn.LeakyReLU, s)) for s in (0.1, 0.5)), "another"),
    ],
)
def test_mismatched_make_raises(rows, tmp_path, make, other_make, message):
    fit(make, *rows, members=2, steps=1).save(tmp_path / "file")
    with pytest.raises(ValueError, match=f"(?s)make does not build.*{message}"):
        Ensemble.load(tmp_path / "file", other_make)


def test_modified_dropout_rate_is_restored(rows, tmp_path):
    saved = fit(partial(make, dropout=0.1), *rows, members=1, steps=1)
    saved.member(0)[2].p = 0.4
    saved.save(tmp_path / "file")
    assert Ensemble.load(tmp_path / "file", partial(make, dropout=0.1)).member(0)[2].p == 0.4


def test_custom_prior_requires_make_prior(rows, tmp_path):
    prior = partial(mlp, 2, 1, (3, 3))
    saved = fit(make, *rows, RandomizedPrior(make=prior), members=2, steps=1)
    saved.save(tmp_path / "file")
    with pytest.raises(ValueError, match="make_prior"):
        Ensemble.load(tmp_path / "file", make)
    assert_same_state(Ensemble.load(tmp_path / "file", make, make_prior=prior), saved, 0)
