"""``Trainer.load_state_dict`` resumes bit for bit, also in another process."""

import io
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import PATHS, assert_same_state, draw_normal, select_first_column
from torch import nn, optim

from repulsive import Anchored, FromPool, NearData, RandomizedPrior, Repulsive, Trainer, cosine, mlp

CHECKPOINT_STEP, STEP_COUNT = 6, 11
create_repulsion = partial(Repulsive, select_first_column, weight=1, n_points=3)


class CountingLoss(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("call_count", torch.zeros(()))

    def forward(self, outputs, y):
        return (outputs - y).square() * self.call_count.add_(1).clone()


def make_network():
    return nn.Sequential(nn.BatchNorm1d(2), mlp(2, 1, (8,), dropout=0.3))


def create_backbone():
    layer = nn.Linear(2, 2)
    layer.load_state_dict({"weight": draw_normal(2, 2), "bias": draw_normal(2)})
    return layer


SCENARIOS = {
    "dropout_schedule": lambda: {"lr": cosine(0.1, STEP_COUNT), "weight_decay": 0.1},
    "fixed_points": lambda: {"method": create_repulsion(NearData(1))},
    "redrawn_points": lambda: {"method": create_repulsion(NearData(1), redraw=True)},
    "sampler": lambda: {"method": create_repulsion(lambda n: torch.randn(n, 2), redraw=True)},
    "anchored_prior": lambda: {"method": [Anchored(1, 0.5, rows=6), RandomizedPrior()]},
    "momentum": lambda: {"optimizer": partial(optim.SGD, momentum=0.9), "lr": lambda i: i / 100},
    "nadam": lambda: {"optimizer": optim.NAdam},
    "lbfgs": lambda: {"optimizer": partial(optim.LBFGS, max_iter=2), "lr": 0.01},
    "loss_buffer": lambda: {"error": CountingLoss()},
    "lazy": lambda: {"make": partial(nn.LazyLinear, 1), "method": RandomizedPrior()},
    "backbone": lambda: {
        "backbone": create_backbone(),
        "method": create_repulsion(FromPool(draw_normal(5, 2)), redraw=True),
    },
}
CASES = [(name, path) for name in SCENARIOS for path in ("replay", "no_replay", "no_vectorize")]


def create_trainer(name="dropout_schedule", path_name="default", **options):
    defaults = {"make": make_network, "members": 2} | PATHS[path_name].options
    return Trainer(**defaults | SCENARIOS[name]() | options)


def train_until(trainer, step_count):
    while trainer.steps < step_count:
        x = draw_normal(6, 2, seed=trainer.steps)
        trainer.step(x, x.prod(1, keepdim=True))
    return trainer


def get_result(trainer):
    ensemble = trainer.ensemble
    return {"state": ensemble.state_dict(), "draws": ensemble.draws} | vars(ensemble.history)


def assert_same_result(actual, expected):
    torch.testing.assert_close(get_result(actual), get_result(expected), rtol=0, atol=0)


def copy_through_file(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def resume_all_cases(directory):
    """Runs in the child process."""
    results = {}
    for case, state in torch.load(directory / "states", weights_only=True).items():
        try:
            trainer = create_trainer(*case)
            trainer.load_state_dict(state)
            results[case] = get_result(train_until(trainer, STEP_COUNT))
        except Exception as error:
            results[case] = repr(error)
    torch.save(results, directory / "results")


@pytest.fixture(scope="module")
def resumed_cases(tmp_path_factory):
    """For each case, the uninterrupted trainer and the result of the child process."""
    directory = tmp_path_factory.mktemp("checkpoints")
    trainers = {case: train_until(create_trainer(*case), CHECKPOINT_STEP) for case in CASES}
    torch.save({case: t.state_dict() for case, t in trainers.items()}, directory / "states")
    subprocess.run([sys.executable, "-W", "error", __file__, directory], check=True, timeout=120)
    results = torch.load(directory / "results", weights_only=True)
    return {case: (train_until(trainers[case], STEP_COUNT), results[case]) for case in CASES}


def test_trainer_resumes_exactly_in_another_process(resumed_cases, subtests):
    for (name, path_name), (trainer, actual) in resumed_cases.items():
        with subtests.test(scenario=name, path=path_name):
            assert isinstance(actual, dict), actual
            PATHS["no_vectorize" if name == "lbfgs" else path_name].assert_taken(trainer.ensemble)
            torch.testing.assert_close(actual, get_result(trainer), rtol=0, atol=0)


@settings(max_examples=12)
@given(st.sampled_from([case for case in CASES if case[0] != "lazy"]), st.integers(0, 5))
def test_checkpoint_at_any_step_equals_uninterrupted_training(case, step):
    first, resumed = train_until(create_trainer(*case), step), create_trainer(*case)
    resumed.load_state_dict(copy_through_file(first.state_dict()))
    assert resumed.steps == step
    expected = train_until(create_trainer(*case), 7)
    assert_same_result(train_until(resumed, 7), expected)
    assert_same_result(train_until(first, 7), expected)


@pytest.mark.parametrize("path_name", PATHS)
def test_trainer_rolls_back_to_earlier_state_repeatedly(path_name):
    trainer = train_until(create_trainer("redrawn_points", path_name), 4)
    state, expected = trainer.state_dict(), create_trainer("redrawn_points", path_name)
    train_until(trainer, 9), train_until(expected, 7)
    for _ in range(2):
        trainer.load_state_dict(state)
        assert_same_result(train_until(trainer, 7), expected)


def test_loaded_trainer_predicts_and_checkpoints_before_next_step():
    first = train_until(create_trainer("anchored_prior"), 4)
    second, third = create_trainer("anchored_prior"), create_trainer("anchored_prior")
    second.load_state_dict(first.state_dict())
    torch.testing.assert_close(*(t.ensemble(draw_normal(3, 2)) for t in (second, first)))
    assert torch.equal(second.ensemble.history.error, first.ensemble.history.error)
    third.load_state_dict(copy_through_file(second.state_dict()))
    assert_same_result(train_until(third, 6), train_until(first, 6))


def test_loaded_trainer_has_draws_before_next_step():
    first, resumed = train_until(create_trainer("fixed_points"), 2), create_trainer("fixed_points")
    resumed.load_state_dict(first.state_dict())
    assert_same_result(resumed, first)


def test_load_does_not_modify_users_shared_submodule():
    def create_with_encoder(encoder):
        encoder.requires_grad_(False)
        return create_trainer(make=lambda: nn.Sequential(encoder, nn.Linear(2, 1)))

    first = train_until(create_with_encoder(nn.Linear(2, 2)), 1)
    resumed = create_with_encoder(encoder := create_backbone())
    resumed.load_state_dict(first.state_dict())
    assert_same_result(train_until(resumed, 2), train_until(first, 2))
    assert_same_state(encoder, create_backbone(), 0)


def test_lazy_trainer_is_checkpointed_before_first_step():
    first, resumed = create_trainer("lazy"), create_trainer("lazy")
    resumed.load_state_dict(copy_through_file(first.state_dict()))
    assert_same_result(train_until(resumed, 2), train_until(first, 2))


def test_resume_keeps_layers_that_were_unfrozen():
    def make():
        return nn.Sequential(encoder, nn.Linear(2, 1))

    encoder = create_backbone().requires_grad_(False)
    first, resumed = train_until(create_trainer(make=make), 3), create_trainer(make=make)
    first.ensemble.requires_grad_()
    resumed.load_state_dict(copy_through_file(train_until(first, 5).state_dict()))
    assert_same_result(train_until(resumed, 8), train_until(first, 8))
    assert_same_state(encoder, create_backbone(), 0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"members": 3}, "the state has 2 members, not 3"),
        ({"make": partial(mlp, 2, 1)}, r"only one of the two has \['0\.num_batches_tracked'"),
        (
            {"make": lambda: nn.Sequential(nn.BatchNorm1d(2), mlp(2, 1, (9,), dropout=0.3))},
            r"'1\.0\.weight' has shape \(8, 2\), not \(9, 2\)",
        ),
    ],
)
def test_state_of_other_networks_raises_and_changes_nothing(options, message):
    trainer = create_trainer(**options)
    with pytest.raises(ValueError, match=message):
        trainer.load_state_dict(train_until(create_trainer(), 1).state_dict())
    assert_same_result(trainer, create_trainer(**options))


def test_state_of_other_methods_raises():
    trainer = create_trainer("fixed_points")
    with pytest.raises(ValueError, match="other methods than this one"):
        trainer.load_state_dict(train_until(create_trainer(), 1).state_dict())
        train_until(trainer, 2)


def test_state_of_module_raises():
    trainer = create_trainer()
    with pytest.raises(ValueError, match="must be a Trainer's state_dict"):
        trainer.load_state_dict(trainer.ensemble.state_dict())


if __name__ == "__main__":
    resume_all_cases(Path(sys.argv[1]))


def test_resumed_trainer_keeps_the_plan_of_the_first_batch():
    """A first batch of all 2,000 rows would make the members too large to batch."""
    x = torch.randn(2000, 2, generator=torch.Generator().manual_seed(0))
    original, resumed = (Trainer(lambda: mlp(2, 1, (256, 32)), members=4) for _ in range(2))
    original.step(x[:8], x[:8, 0])
    resumed.load_state_dict(original.state_dict())
    for trainer in original, resumed:
        trainer.step(x, x[:, 0])
    assert resumed.state_dict()["loop"]["plan"] == original.state_dict()["loop"]["plan"]
    assert_same_state(resumed.ensemble, original.ensemble, 0)
