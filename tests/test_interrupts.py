"""After an interrupt, every member is at the same step, and that step's result is available."""

import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from functools import partial

import pytest
import torch
from oracle import assert_same_state, make_mlp
from torch import nn

from repulsive import Trainer, fit, mlp


@pytest.fixture(autouse=True)
def default_sigint_handler():
    """Background jobs ignore SIGINT. Training must restore the handler."""
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    assert signal.signal(signal.SIGINT, handler) is signal.default_int_handler


def make_stateful():
    """A partial step would leave traces in its running statistics and in its random stream."""
    return nn.Sequential(nn.BatchNorm1d(2), make_mlp(dropout=0.3)).double()


@contextmanager
def expect_sigint(is_training):
    """Sends SIGINT once ``is_training()`` holds, and requires KeyboardInterrupt within a second."""

    def send_signal():
        while not is_finished.wait(0.02):
            if is_training():
                send_times.append(time.perf_counter())
                os.kill(os.getpid(), signal.SIGINT)
                return

    is_finished, send_times, sender = threading.Event(), [], threading.Thread(target=send_signal)
    try:
        with pytest.raises(KeyboardInterrupt) as caught:
            sender.start()
            yield caught
        assert time.perf_counter() - send_times[0] < 1
    finally:
        is_finished.set()
        sender.join()


@pytest.fixture
def completed_steps(monkeypatch):
    """The progress that ``fit`` has reported, which adds no Python to the step itself."""
    counts = []
    monkeypatch.setattr("tqdm.tqdm.update", lambda _, count: counts.append(count))
    return counts


def assert_equals_uninterrupted_fit(ensemble, rows, **options):
    step_count = ensemble.history.error.shape[1]
    expected = fit(make_stateful, *rows, members=3, steps=step_count, **options)
    assert_same_state(ensemble, expected)
    torch.testing.assert_close(ensemble.history.error, expected.history.error)
    torch.testing.assert_close(ensemble(rows[0]), expected(rows[0]))
    assert not any(layer.training for layer in ensemble.modules())


def test_signal_stops_fit_and_its_threads(rows, path, completed_steps):
    threads = set(threading.enumerate())
    with expect_sigint(lambda: sum(completed_steps) >= 3) as caught:
        fit(make_stateful, *rows, members=3, steps=50_000, **path.options)
    ensemble = caught.value.ensemble
    assert not [t for t in set(threading.enumerate()) - threads if "repulsive" in t.name]
    path.assert_taken(ensemble)
    assert 3 <= ensemble.history.error.shape[1] < 50_000
    assert_equals_uninterrupted_fit(ensemble, rows, **path.options)


@pytest.mark.parametrize("call", ["step", "epoch"])
def test_signal_stops_trainer_at_step_boundary(rows, explicit_path, call):
    trainer = Trainer(make_stateful, members=3, **explicit_path.options)
    for _ in range(5):
        trainer.step(*rows)
    x, y = (t.repeat(5000, 1).expand(3, -1, -1) for t in rows)
    batch_count = trainer.ensemble.member(0)[0].num_batches_tracked
    with expect_sigint(lambda: batch_count > 8):
        if call == "epoch":
            trainer.epoch(x, y, 12)
        for _ in range(5000):
            trainer.step(*rows)
    explicit_path.assert_taken(trainer.ensemble)
    assert 8 <= trainer.steps == trainer.ensemble.history.error.shape[1] < 5000
    assert_equals_uninterrupted_fit(trainer.ensemble, rows, **explicit_path.options)
    trainer.step(*rows)
    assert_equals_uninterrupted_fit(trainer.ensemble, rows, **explicit_path.options)


class Interrupter:
    """Raises KeyboardInterrupt once, at ``step``: in the schedule, or in the loss."""

    def __init__(self, source, step, skipped_calls):
        self.source, self.step, self.skipped_calls = source, step, skipped_calls
        self.current_step, self.has_fired = None, False

    def get_lr(self, step):
        self.current_step = step
        self.raise_if_due("schedule")
        return 1e-3

    def raise_if_due(self, source):
        if (source, self.current_step) == (self.source, self.step) and not self.has_fired:
            self.skipped_calls -= 1
            if self.skipped_calls < 0:
                self.has_fired = True
                raise KeyboardInterrupt

    def create_options(self):
        def error(outputs, y):
            self.raise_if_due("loss")
            return (outputs - y).square()

        return {"members": 3, "lr": self.get_lr, "error": error}


# A replayed loss runs only until it is recorded. On the plain path, the second member interrupts.
INTERRUPTIONS = [
    ({"replay": True}, "replayed", "schedule", 6, 0),
    ({}, "batched", "schedule", 6, 0),
    ({}, "batched", "loss", 6, 0),
    ({"vectorize": False}, "plain", "schedule", 6, 0),
    ({"vectorize": False}, "plain", "loss", 6, 1),
]
PARAMETERS = "options", "path_name", "source", "step", "skipped_calls"


@pytest.mark.parametrize(PARAMETERS, INTERRUPTIONS)
def test_interrupt_in_user_code_returns_fit_so_far(
    rows, options, path_name, source, step, skipped_calls
):
    options = options | Interrupter(source, step, skipped_calls).create_options()
    with pytest.raises(KeyboardInterrupt) as caught:
        fit(make_stateful, *rows, steps=20, **options)
    ensemble = caught.value.ensemble
    assert (ensemble.training_path.name, ensemble.history.error.shape) == (path_name, (3, step))
    assert_equals_uninterrupted_fit(ensemble, rows)


@pytest.mark.parametrize("call", ["step", "epoch"])
@pytest.mark.parametrize(
    PARAMETERS,
    [
        *INTERRUPTIONS,
        ({"replay": True}, "replayed", "loss", 3, 0),
        ({"replay": True}, "replayed", "loss", 3, 1),
        ({}, "batched", "loss", 0, 2),
        ({"vectorize": False}, "plain", "loss", 0, 1),
    ],
)
def test_trainer_resumes_after_interrupt_in_user_code(
    rows, call, options, path_name, source, step, skipped_calls
):
    def take_steps(count):
        if call == "epoch":
            return trainer.epoch(*(t.repeat(count, 1).expand(3, -1, -1) for t in rows), 12)
        return [trainer.step(*rows) for _ in range(count)]

    interrupter = Interrupter(source, step, skipped_calls)
    trainer = Trainer(make_stateful, **options, **interrupter.create_options())
    with pytest.raises(KeyboardInterrupt):
        take_steps(10)
    assert trainer.steps == trainer.ensemble.history.error.shape[1] == step
    if step:
        assert_equals_uninterrupted_fit(trainer.ensemble, rows)
    take_steps(4)
    assert (trainer.steps, trainer.ensemble.training_path.name) == (step + 4, path_name)
    assert_equals_uninterrupted_fit(trainer.ensemble, rows)


def test_signal_between_two_members_updates_is_deferred(rows):
    class SignallingSGD(torch.optim.SGD):
        def step(self, closure=None):
            updates.append(self)
            if len(updates) == 11:  # The second member's fourth update.
                signal.raise_signal(signal.SIGINT)
            return super().step(closure)

    updates = []
    with pytest.raises(KeyboardInterrupt) as caught:
        fit(make_stateful, *rows, members=3, steps=9, optimizer=SignallingSGD)
    assert len(updates) == 12
    assert caught.value.ensemble.history.error.shape == (3, 4)
    assert_equals_uninterrupted_fit(caught.value.ensemble, rows, optimizer=torch.optim.SGD)


def test_interrupt_before_first_step_has_ensemble_attribute(rows):
    def error(outputs, y):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt) as caught:
        fit(make_stateful, *rows, members=3, error=error)
    ensemble = caught.value.ensemble
    assert ensemble is None or ensemble.history.error.shape == (3, 0)


def test_signal_during_mode_exit_leaves_no_mode_active():
    """A dispatch mode that stayed active would break later tests, so this uses a subprocess."""
    code = """
import signal, torch, repulsive
from torch.utils._python_dispatch import TorchDispatchMode

def signal_and_exit(*arguments):
    TorchDispatchMode.__exit__ = exit_mode
    signal.raise_signal(signal.SIGINT)
    return exit_mode(*arguments)

signal.signal(signal.SIGINT, signal.default_int_handler)
trainer = repulsive.Trainer(lambda: repulsive.mlp(1, 1, dropout=0.5), members=2, replay=False)
trainer.step([0.0, 1.0], [0.0, 1.0])
exit_mode, TorchDispatchMode.__exit__ = TorchDispatchMode.__exit__, signal_and_exit
try:
    trainer.step([0.0, 1.0], [0.0, 1.0])
except KeyboardInterrupt:
    print(torch._C._len_torch_dispatch_stack())
"""
    assert subprocess.check_output([sys.executable, "-c", code], timeout=60).split() == [b"0"]


def test_interrupt_inside_lbfgs_update_undoes_the_step(rows):
    def error(outputs, y):
        calls.append(None)
        if len(calls) == interrupted_call:
            raise KeyboardInterrupt
        return (outputs - y).square().mean()

    optimizer = partial(torch.optim.LBFGS, max_iter=3, lr=0.1)
    actual, expected = (
        Trainer(lambda: mlp(2, 1).double(), members=2, optimizer=optimizer, error=error)
        for _ in range(2)
    )
    calls, interrupted_call = [], None
    actual.step(*rows)
    interrupted_call = 2 * len(calls)  # The last evaluation of the second member's update.
    with pytest.raises(KeyboardInterrupt):
        actual.step(*rows)
    assert actual.steps == 1
    actual.step(*rows)
    for _ in range(2):
        expected.step(*rows)
    assert_same_state(actual.ensemble, expected.ensemble, 0)
