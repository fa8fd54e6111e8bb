"""``Trainer`` matches a plain loop, including what users modify between steps."""

import copy

import pytest
import torch
from oracle import assert_same_state, run_plain_loop
from torch import nn
from torch.nn import functional

from repulsive import (
    Anchored,
    Bootstrap,
    DivergedError,
    NearData,
    RandomizedPrior,
    Repulsive,
    Trainer,
    cosine,
    fit,
    mlp,
)


def make():
    return nn.Sequential(nn.BatchNorm1d(2), *mlp(2, 1, (8,), activation=nn.LeakyReLU)).double()


def assert_steps_match_plain_loop(
    trainer, batches, edit=lambda step, network: None, make_optimizer=torch.optim.Adam
):
    """Step the trainer and a plain loop on a copy of its last member."""
    member = trainer.ensemble.member(-1)
    clone = copy.deepcopy(member).train()
    optimizer = make_optimizer(clone.parameters())
    for step, (x, y) in enumerate(batches):
        edit(step, member), edit(step, clone)
        loss = trainer.step(x, y)[-1].item()
        compute_loss = lambda f, x=x, y=y: functional.mse_loss(f(x), y)  # noqa: E731
        assert [loss] == pytest.approx(run_plain_loop(clone, compute_loss, 1, lambda _: optimizer))
        torch.testing.assert_close(trainer.ensemble(x)[-1], copy.deepcopy(clone).eval()(x))
    assert_same_state(member, clone)


def test_varying_batches_match_plain_loop(rows, explicit_path):
    x, y = rows
    trainer = Trainer(make, members=3, **explicit_path.options)
    sizes = [5, 5, 2] * 6 + list(range(2, 13))
    assert_steps_match_plain_loop(
        trainer, [(x.roll(i, 0)[:n], y.roll(i, 0)[:n]) for i, n in enumerate(sizes)]
    )
    assert trainer.ensemble.history.error.shape == (3, len(sizes))
    explicit_path.assert_taken(trainer.ensemble)


@pytest.mark.parametrize(
    "edit",
    [
        lambda f: f.load_state_dict({k: v * 0 + 1 for k, v in f.state_dict().items()}),
        lambda f: setattr(f[1].weight, "data", f[1].weight.data / 2),
        lambda f: f[1].requires_grad_(False),
        lambda f: setattr(f[2], "negative_slope", 0.5),
        lambda f: f.__setitem__(2, nn.Tanh()),
        lambda f: f[1].weight.register_hook(torch.neg),
        lambda f: f[1].register_forward_hook(lambda _, __, output: -output),
    ],
)
def test_edit_between_steps_takes_effect(rows, explicit_path, edit):
    trainer = Trainer(make, members=2, **explicit_path.options)
    assert_steps_match_plain_loop(trainer, [rows] * 10, lambda step, f: step == 7 and edit(f))


def test_unfrozen_layer_is_trained(rows, explicit_path):
    def make_frozen():
        network = make()
        network[1].requires_grad_(False)
        return network

    assert_steps_match_plain_loop(
        Trainer(make_frozen, members=2, **explicit_path.options),
        [rows] * 10,
        lambda step, f: step == 7 and f.requires_grad_(),
    )


def test_loss_variable_is_read_at_every_step(rows):
    scale = 1
    trainer = Trainer(make, members=2, lr=1e-12, error=lambda a, b: scale * (a - b).abs())
    before = [trainer.step(*rows) for _ in range(8)][-1]
    scale = 3
    torch.testing.assert_close(trainer.step(*rows), 3 * before)


@pytest.mark.parametrize(
    "edit", [lambda f: setattr(f[0].weight, "data", f[0].weight.data / 9), nn.Module.eval]
)
def test_teacher_is_read_at_every_step(rows, edit):
    def run_training(vectorize):
        teacher = nn.Sequential(nn.Linear(1, 3, bias=False), nn.Dropout(1)).double()
        nn.init.ones_(teacher[0].weight.requires_grad_(False))
        teacher.train(edit is nn.Module.eval)
        error = lambda outputs, y: (outputs - teacher(y)[:, :1]).square()  # noqa: E731
        trainer = Trainer(make, members=2, error=error, vectorize=vectorize)
        for step in range(9):
            step == 7 and edit(teacher)
            trainer.step(*rows)
        return trainer.ensemble

    assert_same_state(run_training(True), run_training(False))


class MergingLinear(nn.Linear):
    """In eval mode it folds a shift into its bias, as low-rank adapters do."""

    def train(self, mode=True):
        self.bias.data += int(self.training) - int(mode)
        return super().train(mode)

    def forward(self, x):
        return super().forward(x) + self.training


def test_overridden_train_runs_around_every_step(rows):
    trainer = Trainer(lambda: MergingLinear(2, 1).double(), members=2, lr=0.1)
    for _ in range(12):
        trainer.step(*rows)
    expected = fit(lambda: MergingLinear(2, 1).double(), *rows, members=2, lr=0.1, steps=12)
    assert_same_state(trainer.ensemble, expected)


def test_parameter_replaced_by_equal_value_is_detected(rows):
    trainer = Trainer(lambda: nn.Linear(2, 1), members=2)
    for _ in range(9):
        trainer.step(*rows)
    member = trainer.ensemble.member(0)
    member.bias = nn.Parameter(member.bias.detach().clone())
    trainer.step(*rows)
    assert "modified" in trainer.ensemble.training_path.reason


def test_deepcopy_after_step_raises(rows):
    trainer = Trainer(make, members=2)
    trainer.step(*rows)
    with pytest.raises(TypeError, match="use its state_dict"):
        copy.deepcopy(trainer)


def test_replaced_member_raises(rows):
    trainer = Trainer(make, members=2)
    trainer.ensemble.members[0] = make()
    with pytest.raises(ValueError, match="replaced"):
        trainer.step(*rows)


def test_assigned_scheduled_and_optimizer_lr_agree(rows):
    optimizers = []
    assigned = Trainer(make, members=2, optimizer=torch.optim.Adam)
    referenced = Trainer(
        make,
        members=2,
        optimizer=lambda p: optimizers.append(torch.optim.Adam(p)) or optimizers[-1],
    )
    scheduled = Trainer(make, members=2, lr=lambda step: 0.1 if step > 6 else 1e-3)
    for step in range(10):
        if step == 7:
            assigned.lr = 0.1
            for optimizer in optimizers:
                optimizer.param_groups[0]["lr"] = 0.1
        for trainer in assigned, referenced, scheduled:
            trainer.step(*rows)
    assert_same_state(assigned.ensemble, referenced.ensemble)
    assert_same_state(scheduled.ensemble, referenced.ensemble)


@pytest.mark.parametrize(
    "method",
    [
        Repulsive(lambda x: x[:, :1], NearData(1), weight=1),
        Anchored(1, 2, rows=12),
        RandomizedPrior(),
    ],
)
def test_full_batches_match_fit(rows, explicit_path, method):
    trainer = Trainer(make, method, members=3, seed=4, **explicit_path.options)
    for _ in range(9):
        trainer.step(*rows)
    expected = fit(make, *rows, method, members=3, seed=4, steps=9)
    explicit_path.assert_taken(trainer.ensemble)
    assert_same_state(trainer.ensemble, expected)
    torch.testing.assert_close(vars(trainer.ensemble.history), vars(expected.history))
    torch.testing.assert_close(trainer.ensemble.draws, expected.draws)


def test_redrawn_points_follow_the_batches(rows):
    point_means = []
    method = Repulsive(
        lambda x: point_means.append(x.mean()) or x[:, :1], NearData(0.1), redraw=True
    )
    trainer = Trainer(lambda: mlp(2, 1), method, members=2)
    for shift in range(0, 80, 10):
        trainer.step(rows[0] + shift, rows[1])
        assert abs(point_means[-1] - shift) < 2


def test_methods_that_need_all_rows_raise(rows):
    with pytest.raises(ValueError, match="all of them at once"):
        Trainer(make, Bootstrap()).step(*rows)
    with pytest.raises(ValueError, match=r"Anchored\(rows"):
        Trainer(make, Anchored())


@pytest.mark.parametrize("valid_step_count", [0, 6])
def test_invalid_batch_changes_neither_members_nor_path(rows, explicit_path, valid_step_count):
    x, y = rows
    method = Repulsive(lambda x: x[:, :1], NearData(0))
    actual, expected = (
        Trainer(lambda: mlp(2, 1), method, members=2, **explicit_path.options) for _ in range(2)
    )
    for _ in range(valid_step_count):
        actual.step(x[:1], y[:1]), expected.step(x[:1], y[:1])
    for *batch, message in [
        (x[:, :1], y, r"shape \((12|rows), 1\)"),
        (x, x, r"y have shape \(12, 2\)"),
        (x * torch.nan, y, "x holds NaN"),
    ]:
        with pytest.raises(ValueError, match=message):
            actual.step(*batch)
    for _ in range(6):
        actual.step(x[:1], y[:1]), expected.step(x[:1], y[:1])
    explicit_path.assert_taken(actual.ensemble)
    assert_same_state(actual.ensemble, expected.ensemble)


def test_divergence_raises(rows):
    trainer = Trainer(make, members=2, optimizer=torch.optim.SGD, lr=1e9)
    with pytest.raises(DivergedError, match="member 0"):
        [trainer.step(*rows) for _ in range(99)]


@pytest.mark.parametrize("batch_size", [3, 5])
@pytest.mark.parametrize(
    "method", [None, Anchored(rows=12), Repulsive(lambda x: x[:, :1], NearData(0.1), redraw=True)]
)
def test_epoch_equals_one_step_per_batch(rows, explicit_path, batch_size, method):
    x, y = (torch.stack([t, t.flip(0)]) for t in rows)
    actual, expected = (
        Trainer(make, method, members=2, lr=cosine(0.01, 20), **explicit_path.options)
        for _ in range(2)
    )
    for _ in range(3):
        actual.epoch(x, y, batch_size)
        for batch in zip(x.split(batch_size, 1), y.split(batch_size, 1), strict=True):
            expected.step(*batch, per_member=True)
    explicit_path.assert_taken(actual.ensemble)
    assert actual.steps == expected.steps
    assert_same_state(actual.ensemble, expected.ensemble)
    torch.testing.assert_close(actual.ensemble.history.error, expected.ensemble.history.error)


def test_member_with_all_zero_weights_skips_step(rows, path):
    trainer = Trainer(make, members=3, **path.options)
    clones = [copy.deepcopy(member).train() for member in trainer.ensemble.members]
    for step in range(9):
        weights = torch.ones(3, 12)
        weights[1] = step not in (5, 6)
        losses = trainer.step(*rows, weights=weights)
        assert (losses > 0).tolist() == weights[:, 0].bool().tolist()
    assert (trainer.steps, trainer.ensemble.training_path.name) == (9, "plain")
    for member, clone, step_count in zip(trainer.ensemble.members, clones, (9, 7, 9), strict=True):
        run_plain_loop(clone, lambda f: functional.mse_loss(f(rows[0]), rows[1]), step_count)
        assert_same_state(member, clone)


@pytest.mark.parametrize("invalid_step", [0, 3])
def test_invalid_batch_does_not_advance_random_streams(rows, invalid_step):
    method = Repulsive(lambda x: x[:, :1], NearData(1), weight=1, bandwidth=1, redraw=True)
    actual, expected = (Trainer(make, method, members=2) for _ in range(2))
    for step in range(6):
        if step == invalid_step:
            with pytest.raises(ValueError, match="y have shape"):
                actual.step(rows[0], rows[0])
        actual.step(*rows), expected.step(*rows)
    assert_same_state(actual.ensemble, expected.ensemble)
