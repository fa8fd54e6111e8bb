"""``fit`` trains independent members, with the given row weights and numeric precision."""

import pytest
import torch
from oracle import (
    InitialStateRecorder,
    assert_matches_plain_loop,
    assert_same_state,
    create_all_methods,
    make_mlp,
    select_first_column,
)
from torch import nn

from repulsive import Anchored, Bootstrap, DivergedError, NearData, Repulsive, fit, mlp


def test_every_path_matches_plain_loop(rows, path, train):
    path.assert_taken(assert_matches_plain_loop(make_mlp, *rows, train=train, **path.options))


@pytest.mark.parametrize("batch_size", [None, 5])
def test_member_is_independent_of_other_members(rows, explicit_path, batch_size):
    x, y = (t.expand(3, -1, -1).clone() for t in rows)
    options = {"steps": 10, "per_member": True, "batch_size": batch_size} | explicit_path.options
    single = fit(make_mlp, x[:1], y[:1], create_all_methods(), members=1, **options)
    y[1:] *= 1000
    ensemble = fit(make_mlp, x, y, create_all_methods(), members=3, **options)
    explicit_path.assert_taken(ensemble)
    assert_same_state(ensemble.member(0), single.member(0))
    assert not torch.allclose(ensemble(x[0])[1], ensemble(x[0])[2])


@pytest.mark.parametrize("batch_size", [None, 5, 13])
def test_zero_weight_rows_change_nothing(rows, explicit_path, batch_size):
    method = [Repulsive(select_first_column, NearData(1), bandwidth=1), Anchored(1), Bootstrap()]
    options = {"members": 2, "steps": 10, "batch_size": batch_size} | explicit_path.options
    padded_rows = (torch.cat([t, 9 + t[:4]]) for t in rows)
    padded = fit(make_mlp, *padded_rows, method, weights=[7] * 12 + [0] * 4, **options)
    explicit_path.assert_taken(padded)
    assert_same_state(padded, fit(make_mlp, *rows, method, **options))


@pytest.mark.parametrize("batch_size", [None, 4, 10])
def test_zero_weight_rows_are_excluded_from_batch_statistics(rows, explicit_path, batch_size):
    def make():
        return nn.Sequential(nn.BatchNorm1d(2), nn.Linear(2, 1)).double()

    (x, y), options = (
        rows,
        {"members": 2, "steps": 9, "batch_size": batch_size} | explicit_path.options,
    )
    weights = torch.arange(12) >= torch.tensor([[3], [5]])
    weighted = fit(make, x.where(weights[:1].T, -9999), y, weights=weights, **options)
    for index, mask in enumerate(weights):
        expected = fit(make, x[mask], y[mask], **options)
        assert_same_state(weighted.member(index), expected.member(index))


def test_weighted_minibatches_converge_to_weighted_least_squares(rows):
    (x, y), weights = rows, torch.arange(1.0, 13).double()
    ensemble = fit(
        lambda: nn.Linear(2, 1, bias=False).double(), x, y, members=2, steps=1500, batch_size=4,
        weights=weights, optimizer=torch.optim.SGD, lr=lambda step: 0.1 * (1 - step / 1500),
    )  # fmt: skip
    root = weights.sqrt()[:, None]
    expected = torch.linalg.lstsq(root * x, root * y).solution
    torch.testing.assert_close(ensemble.member(1).weight.T, expected, atol=5e-3, rtol=0)


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
def test_training_ignores_disabled_gradients(rows, explicit_path, train, context):
    options = {"members": 2, "steps": 5} | explicit_path.options
    methods = [Anchored(rows=12), *create_all_methods()[2:]]
    with context():
        actual = train(make_mlp, *(t.clone() for t in rows), methods, **options)
    explicit_path.assert_taken(actual)
    assert_same_state(actual, train(make_mlp, *rows, methods, **options))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_converges(rows, dtype):
    method = [Bootstrap(), Repulsive(select_first_column, NearData(1))]
    options = {"members": 2, "steps": 200, "batch_size": 6, "lr": 0.01, "dtype": dtype}
    errors = fit(lambda: mlp(2, 1, (16,)), *rows, method, **options).history.error
    assert errors[:, -20:].mean() < errors[:, :5].mean() / 10


def test_autocast_applies_to_training(rows, path, train):
    recorder, (x, y) = InitialStateRecorder(), (t.float() for t in rows)
    options = {"members": 2, "steps": 9, "optimizer": torch.optim.SGD, "lr": 1e-9} | path.options

    def compute_initial_loss():
        return (recorder.networks[1](x) - y).square().mean().item()

    with torch.autocast("cpu", torch.bfloat16):
        ensemble = train(lambda: nn.Linear(2, 1, bias=False), x, y, recorder, **options)
        expected = compute_initial_loss()
    path.assert_taken(ensemble)
    assert ensemble.history.error[1].tolist() == pytest.approx([expected] * 9, rel=1e-5)
    assert compute_initial_loss() != pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("options", [{"optimizer": torch.optim.SGD, "lr": 50}, {"lr": 1e4}])
def test_divergence_raises(rows, explicit_path, options):
    with pytest.raises(DivergedError, match=r"member \d diverged.*Lower lr"):
        fit(make_mlp, *rows, members=2, steps=30, **options, **explicit_path.options)


def test_identical_members_warn(rows, train):
    with pytest.warns(UserWarning, match="members 0 and 1 have identical parameters"):
        train(lambda: torch.manual_seed(0) and mlp(2, 1), *rows, members=2, steps=3)
