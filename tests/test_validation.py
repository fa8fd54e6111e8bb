"""Each invalid argument raises an error that names its own cause."""

import numpy as np
import pytest
import torch
from oracle import make_mlp, select_first_column
from torch import nn
from torch.nn import functional

from repulsive import (
    Anchored,
    Bootstrap,
    FromPool,
    InBox,
    LogUniform,
    NearData,
    RandomizedPrior,
    Repulsive,
    Trainer,
    Uniform,
    fit,
    mlp,
)

WITH_NAN = np.where(np.arange(12) == 7, np.nan, 1)
NETWORK = make_mlp()


def create_repulsion(points=None, reference=select_first_column, **options):
    return Repulsive(reference, NearData(1) if points is None else points, **options)


def fit_with(rows, arguments):
    fit(**{"make": make_mlp, "x": rows[0], "y": rows[1], "members": 2, "steps": 3} | arguments)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"y": WITH_NAN}, r"y holds NaN.*\(7,\)"),
        ({"x": np.stack([WITH_NAN, WITH_NAN], 1)}, r"x holds NaN.*\(7, 0\)"),
        ({"y": np.full(12, 1e300), "dtype": torch.float32}, "y holds .* too large for.*float32"),
        ({"x": np.full((12, 2), 1e300), "dtype": torch.float32}, "x holds .* too large for"),
        ({"x": [["a", "b"]] * 12}, "x must hold only numbers"),
        ({"y": np.ones(11)}, r"same rows; x has shape \(12, 2\).*y has shape \(11,\)"),
        ({"y": np.ones((12, 2))}, r"output has shape \(12, 1\).*y have shape \(12, 2\)"),
        ({"x": np.ones((12, 3))}, r"cannot take x with shape \(12, 3\)"),
        ({"x": np.ones((0, 2)), "y": np.ones(0)}, "x has no rows"),
        ({"make": lambda: mlp(2, 3), "y": np.arange(12) % 3}, "pass error=.*cross_entropy"),
        ({"lr": lambda step: 0.1 - step}, "lr must be .* not negative; got -0.9 at step 1"),
        ({"members": 0}, "members must be an integer of at least 1; got 0"),
        ({"steps": 2.5}, "steps must be an integer of at least 1; got 2.5"),
        ({"seed": -1}, "seed must be an integer of at least 0; got -1"),
        ({"lr": -1}, "lr must be finite and positive; got -1"),
        ({"weight_decay": -1}, "weight_decay must be finite and zero or positive; got -1"),
        ({"batch_size": 0}, "batch_size must be an integer of at least 1; got 0"),
        ({"replay": "yes"}, "replay must be True, False or None; got 'yes'"),
        ({"vectorize": None}, "vectorize must be True or False; got None"),
        ({"weights": np.zeros(12)}, "weights must not be all zero"),
        ({"weights": -np.ones(12)}, "weights must not be negative; got -1"),
        ({"weights": np.ones(5)}, r"weights must have shape \(12,\) or \(2, 12\); got \(5,\)"),
        ({"per_member": True}, r"per_member=True, x must start with \(2, rows\)"),
        ({"method": Bootstrap(), "error": functional.l1_loss}, "one value for each row"),
        ({"method": create_repulsion(weight=[1, 2, 3])}, "weight has 3 values.* 2 members"),
        ({"method": create_repulsion(reference=lambda p: p)}, r"reference gives \(20, 2\)"),
        ({"method": create_repulsion(reference=lambda p: p * np.nan)}, "output holds NaN"),
        ({"method": create_repulsion(FromPool(np.ones((4, 3))))}, r"pool has shape \(rows, 3\)"),
        ({"method": create_repulsion(InBox(0, [1, 1, 1]))}, r"InBox was given shape \(3,\)"),
        ({"make": lambda: NETWORK}, "same module twice"),
        ({"make": nn.ReLU}, "no trainable parameters"),
    ],
)
def test_invalid_fit_value_raises(rows, arguments, message):
    with pytest.raises(ValueError, match=message):
        fit_with(rows, arguments)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"x": torch.utils.data.DataLoader([1])}, r"not a DataLoader.*Trainer\.step"),
        ({"make": NETWORK}, "make must be a function that returns a module"),
        ({"make": list}, "make must return a torch.nn.Module; got list"),
        ({"method": Bootstrap}, r"method must be like Bootstrap\(\)"),
        ({"backbone": torch.tanh}, "backbone must be a torch.nn.Module"),
    ],
)
def test_invalid_fit_type_raises(rows, arguments, message):
    with pytest.raises(TypeError, match=message):
        fit_with(rows, arguments)


@pytest.mark.parametrize(
    ("construct", "message"),
    [
        (lambda: NearData(-1), "NearData's std must be finite and zero or positive; got -1"),
        (lambda: InBox(1, 0), "InBox needs low <= high; got 1 and 0"),
        (lambda: LogUniform(0, 1), r"bounds must be finite and positive; got \(0, 1\)"),
        (lambda: Uniform(2, 1), "bounds need low <= high"),
        (lambda: FromPool([]), "the pool has no points"),
        (lambda: FromPool([1, 2], [0, 0]), "the pool needs 2 weights"),
        (lambda: create_repulsion(weight=-1), "weight must be finite and zero or positive"),
        (lambda: create_repulsion(bandwidth=0), "bandwidth must be finite and positive; got 0"),
        (lambda: create_repulsion(n_points=0), "n_points must be an integer of at least 1"),
        (lambda: Anchored(0), "noise_variance must be finite and positive; got 0"),
        (lambda: Anchored(rows=0), "rows must be an integer of at least 1; got 0"),
        (lambda: RandomizedPrior(-1), "scale must be finite and zero or positive; got -1"),
        (lambda: mlp(1, 1, dropout=1.0, fixed_mask=True), r"dropout rate must lie in \[0, 1\)"),
        (lambda: mlp(1, 1, (0,)), r"at least one unit; got \[1, 0, 1\]"),
        (lambda: Trainer(make_mlp, lr=0), "lr must be finite and positive; got 0"),
    ],
)
def test_invalid_setting_raises(construct, message):
    with pytest.raises(ValueError, match=message):
        construct()
