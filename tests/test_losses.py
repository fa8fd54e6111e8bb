"""The error function receives the outputs and targets of a plain loop."""

from functools import partial

import pytest
import torch
from oracle import (
    InitialStateRecorder,
    assert_matches_plain_loop,
    assert_same_state,
    draw_normal,
    make_mlp,
    run_plain_loop,
)
from torch import nn
from torch.nn import functional

from repulsive import fit, mlp


def make_sequence_network():
    return nn.Sequential(nn.Linear(2, 12), nn.Unflatten(1, (3, 4)))


def test_builtin_losses_match_plain_loop(rows, path):
    x, y = rows
    options, labels = path.options, (x[:, 0] > 0).long()
    path.assert_taken(assert_matches_plain_loop(make_mlp, x, y, error=nn.HuberLoss(), **options))
    classifier = assert_matches_plain_loop(
        lambda: mlp(2, 2, (8,)), x, labels, error=functional.cross_entropy, **options
    )
    path.assert_taken(classifier)


@pytest.mark.parametrize(
    "error",
    [
        lambda outputs, y: ((outputs - y) / y).abs(),
        lambda outputs, y: ((outputs - y).abs() - 9).clamp(min=0),
        lambda outputs, y: ((outputs - outputs[:, 0]) * (y[:, 0] - y)).relu(),
    ],
    ids=["relative", "always_zero", "pairwise_ranking"],
)
def test_custom_losses_match_plain_loop(rows, path, error):
    ensemble = assert_matches_plain_loop(make_mlp, *rows, error=error, **path.options)
    path.assert_taken(ensemble, custom=True)


@pytest.mark.parametrize("is_soft", [False, True])
def test_cross_entropy_receives_sequence_axes(rows, path, is_soft):
    labels = (torch.arange(48) % 3).view(12, 4)
    y = functional.one_hot(labels).mT.double() if is_soft else labels
    options = {"error": functional.cross_entropy} | path.options
    path.assert_taken(assert_matches_plain_loop(make_sequence_network, rows[0], y, **options))


def test_loss_can_transpose_sequence_outputs(rows, path, train):
    def error(logits, labels):
        return functional.cross_entropy(logits.mT, labels)

    labels, options = (torch.arange(36) % 4).view(12, 3), {"error": error, "train": train}
    ensemble = assert_matches_plain_loop(
        make_sequence_network, rows[0], labels, **options, **path.options
    )
    path.assert_taken(ensemble, custom=True)


def test_loss_receives_output_axes_that_targets_lack(rows, path, train):
    def error(outputs, y):
        shapes.add(outputs.shape[1:])
        return -(-(outputs[..., 0] - y).square() + outputs[..., 1].log_softmax(1)).logsumexp(1)

    shapes, options = set(), {"error": error, "train": train} | path.options
    ensemble = assert_matches_plain_loop(make_sequence_network, *rows, **options)
    path.assert_taken(ensemble, custom=True)
    assert shapes == {(3, 4)}
    assert ensemble(rows[0]).shape == (3, 12, 3, 4)


@pytest.mark.parametrize("error", [functional.mse_loss, lambda outputs, y: (outputs - y) ** 2])
def test_vector_target_gets_shape_of_single_output(rows, path, error):
    (x, y), options = rows, {"members": 2, "steps": 4} | path.options
    actual = fit(make_mlp, x, y[:, 0], error=error, **options)
    assert_same_state(actual, fit(make_mlp, x, y, **options))


def test_integer_targets_are_converted_if_loss_requires_floats(rows, path):
    x, labels = rows[0], (rows[0][:, 0] > 0).long()
    options = {"members": 2, "steps": 4, "error": nn.BCEWithLogitsLoss()} | path.options
    actual = fit(make_mlp, x, labels, **options)
    path.assert_taken(actual)
    assert_same_state(actual, fit(make_mlp, x, labels.double()[:, None], **options))


@pytest.mark.parametrize("full", [False, True])
def test_gaussian_nll_loss_is_vectorized(rows, path, full):
    def error(outputs, y):
        return functional.gaussian_nll_loss(outputs[:, :1], y, outputs[:, 1:].exp(), full=full)

    ensemble = assert_matches_plain_loop(
        lambda: mlp(2, 2, (4,)), *rows, error=error, **path.options
    )
    path.assert_taken(ensemble, custom=True)


@pytest.mark.parametrize("reduce", [torch.abs, lambda residuals: residuals.square().mean()])
def test_accidental_broadcast_raises(rows, path, reduce):
    def error(outputs, y):
        return reduce(outputs[:, 0] - y)

    with pytest.raises(ValueError, match="every output against every target"):
        fit(make_mlp, *rows, members=2, steps=2, error=error, **path.options)


class BufferCounterLoss(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("call_count", torch.zeros(()))

    def forward(self, outputs, y):
        return (outputs - y).square().mean() * self.call_count.add_(1).clone()


class RunningMeanLoss:
    def __init__(self):
        self.state = {"mean": 1}

    def __call__(self, outputs, y):
        error = (outputs - y).square().mean()
        self.state["mean"] = (self.state["mean"] + error.detach()) / 2
        return error / self.state["mean"]


class FirstValueLoss:
    def __call__(self, outputs, y):
        error = (outputs - y).square().mean()
        if not hasattr(self, "first"):
            self.first = error.detach()
        return error / self.first + outputs.abs().mean()


@pytest.mark.parametrize("vectorize", [True, False])
@pytest.mark.parametrize("loss_class", [BufferCounterLoss, RunningMeanLoss, FirstValueLoss])
def test_loss_object_is_copied_for_each_member(rows, train, loss_class, vectorize):
    recorder, (x, y), original = InitialStateRecorder(), rows, loss_class()
    options = {"members": 3, "steps": 9, "error": original, "vectorize": vectorize}
    ensemble = train(make_mlp, x, y, recorder, **options)
    for index, network in recorder.networks.items():
        error = loss_class()
        run_plain_loop(network, lambda f, error=error: error(f(x), y), 9)
        assert_same_state(ensemble.member(index), network)
    outputs = draw_normal(12, 1)
    assert original(outputs, y) == loss_class()(outputs, y)


def test_loss_function_is_shared_and_its_variables_are_not_rewound(rows):
    def error(outputs, y):
        nonlocal call_count
        call_count += 1
        return 0 * outputs.sum() + call_count

    call_count = 0
    ensemble = fit(make_mlp, *rows, members=3, steps=4, error=error, vectorize=False)
    assert ensemble.history.error.T.flatten().tolist() == list(range(1, 13))
    assert call_count == 12


def test_loss_that_squeezes_outputs_gets_flat_targets_without_warning(rows):
    x, y = rows
    train = partial(fit, lambda: mlp(2, 1).double(), x, y[:, 0], members=2, steps=4)
    actual = train(error=lambda outputs, y: functional.mse_loss(outputs.squeeze(-1), y))
    assert_same_state(actual, train())
