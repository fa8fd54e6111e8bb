"""Random architectures, losses, optimisers and weights, against the plain loop."""

from functools import partial

import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import PATHS, InitialStateRecorder, assert_same_state, run_plain_loop
from torch import nn, optim
from torch.nn import functional

from repulsive import Trainer, fit

ROWS, WIDTH, STEPS = 11, 4, 7


class Wrapped(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.linear, self.call_count = function, nn.Linear(WIDTH, WIDTH), 0
        self.gate = nn.Parameter(torch.zeros(()))

    def forward(self, x):
        return self.function(self, x)


def apply_warmup(self, x):
    self.call_count += 1
    return self.linear(x) * min(1, self.call_count / 4)


def reverse_gradient(self, x):
    hidden = self.linear(x)
    if hidden.requires_grad:
        hidden.register_hook(torch.neg)
    return hidden


def renormalize_weight(self, x):
    self.linear.weight.data = self.linear.weight.data.renorm(2, 0, 0.5)
    return self.linear(x)


def make_repeated_layer():
    return nn.Sequential(*[nn.Linear(WIDTH, WIDTH), nn.Tanh()] * 2)


IMPURE_LAYERS = [
    partial(Wrapped, function) for function in (apply_warmup, reverse_gradient, renormalize_weight)
]
LAYERS = [
    *(nn.Tanh, nn.GELU, nn.PReLU, make_repeated_layer),
    lambda: nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.ReLU(inplace=True)),
    *(partial(layer_class, WIDTH) for layer_class in (nn.BatchNorm1d, nn.LayerNorm, nn.RMSNorm)),
    partial(nn.Linear, WIDTH, WIDTH),
    lambda: nn.Linear(WIDTH, WIDTH).requires_grad_(False),
    lambda: nn.Sequential(nn.Linear(WIDTH, 1), nn.BatchNorm1d(1), nn.Linear(1, WIDTH)),
    lambda: nn.Sequential(nn.Unflatten(1, (1, WIDTH)), nn.Conv1d(1, 2, 3), nn.Flatten()),
    partial(nn.Softmax, 0),
    *IMPURE_LAYERS,
    partial(Wrapped, lambda s, x: x + s.gate * s.linear(x - x.mean(0))),
    partial(Wrapped, lambda s, x: s.linear(x) if x.sum() > 0 else x),
    partial(Wrapped, lambda s, x: x / len(x)),
]
ERRORS = [
    lambda a, b: (a - b).square(),
    lambda a, b: ((a - b) / b).abs(),
    lambda a, b: (a - b).square() / b.var(),
    nn.HuberLoss(reduction="none"),
    partial(functional.smooth_l1_loss, reduction="none"),
]
# A large epsilon, or gradients that are only rounding noise would take full-size steps.
OPTIMIZERS = [
    partial(optim.AdamW, lr=0.02, eps=1e-3, weight_decay=0.3),
    partial(optim.Adam, lr=0.02, eps=1e-3, amsgrad=True),
    partial(optim.Adam, lr=0.02, eps=1e-3, fused=True),
    partial(optim.SGD, lr=0.01, momentum=0.5, nesterov=True),
    partial(optim.Adagrad, eps=1e-3, initial_accumulator_value=0.1),
    partial(optim.RMSprop, eps=1e-3),
    optim.ASGD,
    lambda ps: optim.SGD([{"params": [p], "weight_decay": p.ndim / 4} for p in ps], 0.01),
]


@settings(max_examples=60)
@given(
    st.lists(st.sampled_from(LAYERS), max_size=3),
    st.sampled_from(ERRORS),
    st.sampled_from(OPTIMIZERS),
    st.sampled_from(["uniform", "random", "with zeros"]),
    st.booleans(),
    st.sampled_from(list(PATHS)),
    st.integers(0, 99),
)
def test_random_problem_matches_plain_loop(
    layers, error, optimizer, weighting, is_stepwise, path_name, seed
):
    def make():
        body = (layer() for layer in layers)
        return nn.Sequential(nn.Linear(2, WIDTH), *body, nn.Linear(WIDTH, 1)).double()

    generator = torch.Generator().manual_seed(seed)
    x, noise = torch.randn(2, ROWS, 2, dtype=torch.float64, generator=generator)
    y = 3 + x[:, :1].sin() + noise[:, :1].tanh()
    weights = torch.rand(3, ROWS, generator=generator).double() + 0.1
    weights = weights**0 if weighting == "uniform" else weights
    weights[2, :4] *= weighting != "with zeros"
    recorder, options = (
        InitialStateRecorder(),
        {"members": 3, "seed": seed, "error": error, "optimizer": optimizer},
    )
    is_impure = any(layer in IMPURE_LAYERS for layer in layers)
    options |= {} if is_impure and path_name == "replay" else PATHS[path_name].options
    if is_stepwise:
        trainer = Trainer(make, recorder, **options)
        for _ in range(STEPS):
            trainer.step(x, y, weights=weights)
        ensemble = trainer.ensemble
    else:
        ensemble = fit(make, x, y, recorder, steps=STEPS, weights=weights, **options)

    for index, row_weights in enumerate(weights):

        def loss(f, row_weights=row_weights, mask=row_weights > 0):
            return error(f(x[mask]), y[mask])[:, 0] @ row_weights[mask] / row_weights.sum()

        run_plain_loop(recorder.networks[index], loss, STEPS, optimizer)
        assert_same_state(ensemble.member(index), recorder.networks[index], 1e-7)
