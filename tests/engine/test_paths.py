"""Which path training takes, and that users' Python runs as in a plain loop."""

import threading
from contextvars import ContextVar
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from oracle import (
    InitialStateRecorder,
    assert_matches_plain_loop,
    assert_same_state,
    make_mlp,
    run_plain_loop,
    select_first_column,
)
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from repulsive import Bootstrap, NearData, Repulsive, Trainer, fit, mlp


class Network(nn.Module):
    def __init__(self, function=torch.neg):
        super().__init__()
        self.first, self.last, self.function = nn.Linear(2, 6), nn.Linear(6, 1), function

    def forward(self, x):
        return self.last(self.function(functional.gelu(self.first(x))))


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn = nn.LSTM(2, 1, batch_first=True)

    def forward(self, x):
        return self.rnn(x[:, None])[0][:, 0]


def make_with_instance_forward():
    network = nn.Sequential(nn.Linear(2, 1), nn.Identity())
    network[1].forward = select_first_column
    return network


def make_with_own_closure():
    gain = 2
    return Network(lambda hidden: gain * hidden)


def read_value(hidden):
    return hidden * (hidden.abs().sum().item() > 0)


@pytest.mark.parametrize(
    ("make", "options", "name", "reason"),
    [
        (make_mlp, {}, "replayed", "known to be pure"),
        (make_mlp, {"replay": False}, "batched", "replay=False"),
        (make_mlp, {"vectorize": False, "replay": True}, "plain", "vectorize=False"),
        (make_mlp, {"error": lambda a, b: (a - b).abs()}, "batched", "<lambda> is not known"),
        (make_mlp, {"optimizer": torch.optim.Adafactor}, "plain", "Adafactor"),
        (make_with_instance_forward, {}, "batched", "select_first_column is not known"),
        (Network, {}, "batched", "Network is not known to be pure: if it is, replay=True"),
        (Network, {"replay": True}, "replayed", "replay=True"),
        (partial(Network, lambda h: h[:, [1, 0, 3, 2, 5, 4]]), {"replay": True}, "replayed", ""),
        (partial(Network, read_value), {}, "plain", "vmap failed"),
        (partial(Network, read_value), {"replay": True}, "plain", "reads a tensor's values"),
        (make_with_own_closure, {}, "plain", "members 0 and 1 differ in network.function"),
        (Recurrent, {}, "plain", "recurrent"),
        (Recurrent, {"replay": True}, "replayed", "replay=True"),
    ],
)
def test_path_is_reported_with_reason(rows, train, make, options, name, reason):
    path = assert_matches_plain_loop(make, *rows, train=train, **options).training_path
    assert path.name == name
    assert reason in path.reason


def test_single_custom_member_takes_plain_path(rows):
    path = fit(Network, *rows, members=1, steps=2).training_path
    assert path.name == "plain"
    assert "only one member" in path.reason


def test_converged_members_are_replayed(rows):
    x, y = rows
    trained = fit(lambda: mlp(2, 1), x, y, members=3, steps=5)
    further = fit(trained, x.expand(3, *x.shape), trained(x) + 1e-7, per_member=True, steps=3)
    assert further.training_path.name == "replayed"


def test_replay_matches_batched_step_with_dropout_and_bootstrap(rows):
    method = [Bootstrap(), Repulsive(select_first_column, NearData(1), bandwidth=1)]
    make, options = partial(make_mlp, dropout=0.5), {"members": 3, "steps": 9}
    replayed, batched = (fit(make, *rows, method, replay=r, **options) for r in (None, False))
    assert (replayed.training_path.name, batched.training_path.name) == ("replayed", "batched")
    assert_same_state(replayed, batched)


def test_forward_runs_at_every_step_unless_replayed(rows, path, train):
    def count_calls(step_count):
        calls = []
        make = partial(Network, lambda hidden: calls.append(None) or hidden)
        ensemble = train(make, *rows, members=3, steps=step_count, **path.options)
        path.assert_taken(ensemble, custom=True)
        return len(calls)

    expected = {"replayed": 0, "batched": 10, "plain": 30}[path.custom_name]
    assert count_calls(16) - count_calls(6) == expected


@pytest.mark.parametrize("vectorize", [True, False])
def test_custom_code_runs_in_callers_thread_and_context(rows, vectorize):
    def error(outputs, y):
        threads.add(threading.current_thread())
        return gain.get() * (outputs - y).square().mean()

    gain, threads = ContextVar("gain", default=0), set()
    gain.set(1)
    ensemble = fit(Network, *rows, members=2, steps=3, error=error, vectorize=vectorize)
    assert ensemble.history.error.min() > 0
    assert threads == {threading.current_thread()}


def test_schedule_is_called_once_before_each_step(rows, path, train):
    def get_lr(step):
        steps.append(step)
        return 0.01

    steps = []
    path.assert_taken(train(make_mlp, *rows, members=2, steps=9, lr=get_lr, **path.options))
    assert steps == list(range(9))


@pytest.mark.parametrize("vectorize", [True, False])
def test_loss_reads_value_that_schedule_sets(rows, train, vectorize):
    def get_lr(step):
        vars(settings).update(offset=step**2)
        return 0.01

    settings = SimpleNamespace(offset=-1)
    options = {"lr": get_lr, "error": lambda outputs, _: 0 * outputs + settings.offset}
    ensemble = train(make_mlp, *rows, members=2, steps=5, vectorize=vectorize, **options)
    assert ensemble.history.error[1].tolist() == pytest.approx([0, 1, 4, 9, 16])


@pytest.mark.parametrize(
    "late_function",
    [
        lambda h: 2 * h,
        lambda h: h / h.abs().max().item(),
        lambda h: h.register_hook(torch.neg) and h if h.requires_grad else h,
    ],
)
@pytest.mark.parametrize("optimizer", [None, torch.optim.NAdam, torch.optim.Adagrad])
def test_late_branch_matches_plain_loop(rows, late_function, optimizer):
    def apply_branch(hidden):
        return late_function(hidden) if state.step > 5 else hidden

    def get_lr(step):
        state.step = step
        return 0.01

    def make():
        return nn.Sequential(nn.BatchNorm1d(2), Network(apply_branch)).double()

    recorder, (x, y), state = InitialStateRecorder(), rows, SimpleNamespace(step=0)
    batched = fit(make, x, y, members=3, steps=6, lr=get_lr, optimizer=optimizer)
    ensemble = fit(make, x, y, recorder, members=3, steps=10, lr=get_lr, optimizer=optimizer)
    assert (batched.training_path.name, ensemble.training_path.name) == ("batched", "plain")
    network = recorder.networks[2]
    expected_optimizer = (optimizer or torch.optim.Adam)(network.parameters(), lr=0.01)
    for step in range(10):
        state.step = step
        run_plain_loop(
            network, lambda f: functional.mse_loss(f(x), y), 1, lambda _: expected_optimizer
        )
    assert_same_state(ensemble.member(2), network)


def test_retried_step_repeats_draws_and_buffer_updates(rows):
    def drop_and_read(hidden):
        hidden = functional.dropout(hidden, 0.5)
        attempts.append(trainer.steps)
        return read_value(hidden) if trainer.steps >= 4 else hidden

    def make():
        return nn.Sequential(nn.BatchNorm1d(2), Network(drop_and_read)).double()

    ensembles = []
    for vectorize, expected_attempts in (True, 3), (False, 2):
        trainer, attempts = Trainer(make, members=2, vectorize=vectorize), []
        for _ in range(4):
            trainer.step(*rows)
        assert trainer.ensemble.training_path.name == ("batched" if vectorize else "plain")
        trainer.step(*rows), trainer.step(*rows)
        assert attempts.count(4) >= expected_attempts  # The batched attempt, then each member.
        ensembles.append(trainer.ensemble)
    assert "vmap failed" in ensembles[0].training_path.reason
    assert_same_state(*ensembles)


@pytest.mark.parametrize(
    "register",
    [
        lambda f, log: f.first.weight.register_hook(lambda gradient: log.append(gradient)),
        lambda f, log: f.first.weight.register_post_accumulate_grad_hook(log.append),
        lambda f, log: f.last.register_forward_hook(lambda *_: log.append(f)),
        lambda f, log: f.last.register_full_backward_hook(lambda *_: log.append(f)),
    ],
)
def test_hooks_run_once_per_step_and_member(rows, register):
    def make():
        register(network := Network(), log)
        return network

    log = []
    assert "hooks" in fit(make, *rows, members=3, steps=7).training_path.reason
    assert len(log) == 21


def test_activation_checkpoint_recomputes_same_dropout_mask(rows):
    dropout, options = partial(functional.dropout, p=0.5), {"members": 2, "steps": 9}
    checkpointed = partial(Network, partial(checkpoint, dropout, use_reentrant=False))
    expected = fit(partial(Network, dropout), *rows, vectorize=False, **options)
    assert_same_state(fit(checkpointed, *rows, **options), expected, 1e-6)
