"""Each member's optimiser behaves as if it had been created for that member alone."""

from functools import partial

import pytest
from oracle import (
    InitialStateRecorder,
    assert_matches_plain_loop,
    assert_same_state,
    make_mlp,
    run_plain_loop,
)
from torch import nn, optim
from torch.nn import functional

from repulsive import fit


def group_by_shape(parameters):
    matrices, biases = ([p for p in parameters if p.ndim == ndim] for ndim in (2, 1))
    groups = [{"params": matrices}, {"params": biases, "weight_decay": 0}]
    return optim.AdamW(groups, weight_decay=0.5)


def group_by_index(parameters):
    return optim.SGD([{"params": parameters[:1], "lr": 0.1}, {"params": parameters[3]}], 0.01)


def clip_gradients(optimizer, *_):
    nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 0.01)


def create_with_clipping(parameters):
    optimizer = optim.SGD(parameters, 0.1)
    optimizer.register_step_pre_hook(clip_gradients)
    return optimizer


def create_with_projection(parameters):
    def project_parameters(*_):
        for p in parameters:
            p.data = p.data / p.data.norm()

    optimizer = optim.SGD(parameters, 0.1)
    optimizer.register_step_post_hook(project_parameters)
    return optimizer


class ClippingSGD(optim.SGD):
    def step(self, closure=None):
        clip_gradients(self)
        return super().step(closure)


class SGDWithoutClosure(optim.SGD):
    def step(self):
        return super().step()


@pytest.mark.parametrize(
    "optimizer",
    [partial(optim.SGD, lr=0.05, momentum=0.9), optim.RMSprop, group_by_shape, group_by_index],
)
def test_elementwise_optimizer_matches_plain_loop(rows, explicit_path, train, optimizer):
    options = {"optimizer": optimizer, "train": train} | explicit_path.options
    explicit_path.assert_taken(assert_matches_plain_loop(make_mlp, *rows, **options))


@pytest.mark.parametrize(
    "optimizer",
    [
        *(partial(optim.LBFGS, max_iter=2, lr=0.1), optim.Adafactor),
        *(create_with_projection, create_with_clipping, ClippingSGD, SGDWithoutClosure),
    ],
)
def test_other_optimizer_takes_plain_path(rows, train, optimizer):
    options = {"optimizer": optimizer, "train": train, "tolerance": 1e-7}
    assert assert_matches_plain_loop(make_mlp, *rows, **options).training_path.name == "plain"


def test_schedule_and_weight_decay_match_adamw(rows, path, train):
    recorder, (x, y) = InitialStateRecorder(), rows
    options = {"lr": lambda step: 0.1 / (step + 1), "weight_decay": 0.3} | path.options
    ensemble = train(make_mlp, x, y, recorder, members=2, steps=9, **options)
    path.assert_taken(ensemble)
    network = recorder.networks[1]
    optimizer = optim.AdamW(network.parameters(), weight_decay=0.3)
    for step in range(9):
        optimizer.param_groups[0]["lr"] = 0.1 / (step + 1)
        run_plain_loop(network, lambda f: functional.mse_loss(f(x), y), 1, lambda _: optimizer)
    assert_same_state(ensemble.member(1), network)


def test_zero_weight_decay_overrides_optimizer_default(rows):
    options = {"members": 2, "steps": 9, "weight_decay": 0}
    expected = fit(make_mlp, *rows, **options)
    for optimizer in optim.AdamW, lambda parameters: optim.AdamW(parameters):
        assert_same_state(fit(make_mlp, *rows, optimizer=optimizer, **options), expected)


def test_each_group_follows_schedule_as_factory_defines(rows, path):
    def create_optimizer(parameters, lr):
        groups = [{"params": parameters[:1], "lr": lr / 10}, {"params": parameters[1:2], "lr": 0.3}]
        return optim.SGD([*groups, {"params": parameters[2:]}], lr)

    recorder, (x, y) = InitialStateRecorder(), rows
    options = {"optimizer": create_optimizer, "lr": lambda step: step / 50} | path.options
    ensemble = fit(make_mlp, x, y, recorder, members=2, steps=6, **options)
    path.assert_taken(ensemble)
    for step in range(6):
        optimizer = partial(create_optimizer, lr=step / 50)
        run_plain_loop(recorder.networks[1], lambda f: functional.mse_loss(f(x), y), 1, optimizer)
    assert_same_state(ensemble.member(1), recorder.networks[1])
