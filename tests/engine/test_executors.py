"""Both executors replay batched and per-member steps, on any partitions and threads."""

import subprocess
import sys
import threading
from functools import partial

import pytest
import torch
from oracle import assert_matches_plain_loop, assert_same_state, create_all_methods, make_mlp
from torch import nn

from repulsive import fit
from repulsive.engine import batched, executors, plain, replay, selection, workers


@pytest.fixture(params=["torchscript", "python"])
def executor(request, monkeypatch):
    """Selects an executor, and afterwards asserts that it alone replayed several steps."""
    compile_torchscript, execute_in_python = (
        executors._compile_torchscript,
        executors._execute_in_python,
    )
    executions = []

    def compile_and_count(calls):
        if request.param == "python":
            raise AttributeError("TorchScript is unavailable")
        execute = compile_torchscript(calls)
        return lambda: executions.append("torchscript") or execute()

    def execute_and_count(*arguments):
        executions.append("python")
        execute_in_python(*arguments)

    monkeypatch.setattr(executors, "_compile_torchscript", compile_and_count)
    monkeypatch.setattr(executors, "_execute_in_python", execute_and_count)
    yield
    assert set(executions) == {request.param}
    assert len(executions) > 4


@pytest.fixture(params=["batched", "per_member"])
def granularity(request, monkeypatch):
    """Selects how many members a recording holds, and afterwards asserts that it did."""

    def initialize_and_record(step, inner, *arguments):
        inner_types.add(type(inner))
        initialize(step, inner, *arguments)

    initialize, inner_types = replay.ReplayedStep.__init__, set()
    monkeypatch.setattr(replay.ReplayedStep, "__init__", initialize_and_record)
    if request.param == "per_member":
        monkeypatch.setattr(selection, "_MAX_BATCHED_BYTES", 0)
    yield
    assert inner_types == {batched.BatchedStep if request.param == "batched" else plain.PlainStep}


def make_normalized():
    return nn.Sequential(nn.BatchNorm1d(2), make_mlp(activation=nn.GELU))


def make_convolutional():
    layers = nn.Conv2d(1, 3, 2, padding=1), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()
    return nn.Sequential(nn.Unflatten(1, (1, 2, 1)), *layers, nn.Linear(3, 1))


@pytest.mark.usefixtures("executor", "granularity")
@pytest.mark.parametrize("make", [make_mlp, make_normalized, make_convolutional])
def test_replay_matches_plain_loop(rows, train, make):
    assert assert_matches_plain_loop(make, *rows, train=train).training_path.name == "replayed"


@pytest.mark.usefixtures("executor", "granularity")
@pytest.mark.parametrize(
    ("dropout", "methods", "batch_size"), [(0.3, [], None), (0, create_all_methods(), 5)]
)
def test_replay_draws_same_samples_as_plain_path(rows, dropout, methods, batch_size):
    make = partial(make_mlp, dropout=dropout)
    options = {"members": 3, "steps": 8, "batch_size": batch_size}
    replayed = fit(make, *rows, methods, **options)
    assert replayed.training_path.name == "replayed"
    assert_same_state(replayed, fit(make, *rows, methods, vectorize=False, **options))


def test_incorrect_replay_is_discarded(rows, train, monkeypatch):
    monkeypatch.setattr(replay, "compile_calls", lambda calls: executors.compile_calls(calls[1:]))
    path = assert_matches_plain_loop(make_mlp, *rows, train=train).training_path
    assert path.name == "batched"
    assert "the replay differs" in path.reason


@pytest.mark.parametrize(("use_replay", "thread_count"), [(None, 2), (False, 1)])
def test_partitions_and_threads_do_not_change_result(
    rows, monkeypatch, set_thread_count, use_replay, thread_count
):
    def run_fit():
        threads_by_step.clear()
        options = {"members": 5, "steps": 10, "batch_size": 5, "replay": use_replay}
        return fit(partial(make_mlp, dropout=0.3), *rows, create_all_methods(), **options)

    def compute_and_record(step, batch):
        threads_by_step[id(step)] = threading.current_thread()
        return compute_gradients(step, batch)

    step_class, threads_by_step = batched.BatchedStep, {}
    compute_gradients = step_class.compute_gradients
    monkeypatch.setattr(step_class, "compute_gradients", compute_and_record)
    set_thread_count(2)
    expected = run_fit()
    assert len(threads_by_step) == 1
    monkeypatch.setattr(workers, "_PARTITION_BYTES", 1)
    monkeypatch.setattr(workers, "_MIN_BYTES_PER_WORKER", 1)
    actual = run_fit()
    assert (len(threads_by_step), len(set(threads_by_step.values()))) == (5, thread_count)
    assert torch.get_num_threads() == 2
    assert actual.training_path == expected.training_path
    assert_same_state(actual, expected)
    torch.testing.assert_close(vars(actual.history), vars(expected.history))


def test_thread_limit_ends_with_its_context():
    code = """
import threading, torch, repulsive
from threadpoolctl import threadpool_limits
torch.set_num_threads(3)
torch.get_num_threads()
with threadpool_limits(1):
    repulsive.fit(lambda: repulsive.mlp(1, 1), [0, 1], [0, 1], steps=3)
print(torch.get_num_threads())
threading.Thread(target=lambda: print(torch.get_num_threads())).start()
"""
    assert subprocess.check_output([sys.executable, "-c", code]).split() == [b"3", b"3"]
