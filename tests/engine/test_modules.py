"""Common and irregular modules match the plain loop, and share no trainable state."""

import random
from functools import partial

import numpy as np
import pytest
import torch
from oracle import (
    InitialStateRecorder,
    assert_matches_plain_loop,
    assert_same_state,
    run_plain_loop,
)
from torch import nn

from repulsive import FromPool, Repulsive, fit, mlp


class Custom(nn.Module):
    """``function(self, x)`` followed by a linear head."""

    def __init__(self, function, width, **parts):
        super().__init__()
        self.function, self.head = function, nn.Linear(width, 1)
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x):
        return self.head(self.function(self, x))


def make_tied():
    network = mlp(2, 1, (4, 4, 4))
    network[4].weight = network[2].weight
    return network


def make_frozen():
    network = mlp(2, 1, (4,))
    network[0].requires_grad_(False)
    return network


def count_calls(self, x):
    self.call_count += 1
    return x * (1 + self.call_count // 4)


def rebind_buffer(self, x):
    self.norm.running_mean = 0.9 * self.norm.running_mean + 0.1 * self.head.weight.detach()[0]
    return x + self.norm.running_mean


def clamp_weight(self, x):
    with torch.no_grad():
        self.head.weight.clamp_(-0.1, 0.1)
    return x


def assign_data(self, x):
    self.head.weight.data = self.head.weight.data.renorm(2, 0, 0.2)
    return x


def mask_gradient(self, x):
    hidden = self.inner(x)
    if hidden.requires_grad:  # Under vmap this is False. The hook acts only on the last row.
        hidden.register_hook(lambda g: g * (torch.arange(len(g)) < 8)[:, None])
    return hidden


def add_noise(self, x):
    return x + torch.as_tensor(self.rng.normal(size=x.shape))


def make_cnn(**options):
    return nn.Sequential(
        nn.Conv2d(2, 3, (3, 2), padding=1), nn.ReLU(), nn.MaxPool2d(2),
        nn.Conv2d(3, 4, 2, **options), nn.Tanh(), nn.AdaptiveAvgPool2d(1), nn.Flatten(),
        nn.Linear(4, 1),
    )  # fmt: skip


def make_transformer():
    layer = nn.TransformerEncoderLayer(4, 2, 8, dropout=0, batch_first=True)
    return Custom(lambda s, x: s.layer(x).mean(1), 4, layer=layer)


def get_recurrent_factory(layer_class):
    return lambda: Custom(
        lambda s, x: s.rnn(x)[0][:, -1], 3, rnn=layer_class(4, 3, batch_first=True)
    )


def make_embedding(**options):
    return nn.Sequential(nn.Embedding(5, 3, **options), nn.Flatten(), nn.Linear(6, 1))


generator = torch.Generator().manual_seed(0)
TABLE, IMAGES, SERIES = (
    torch.randn(9, *shape, dtype=torch.float64, generator=generator)
    for shape in [(2,), (2, 7, 6), (5, 4)]
)
TOKENS = torch.randint(5, (9, 2), generator=generator)
Y = torch.randn(9, 1, dtype=torch.float64, generator=generator)

PURE_MODULES = {
    "mlp": (lambda: mlp(2, 1, (8, 8), activation=nn.GELU), TABLE),
    "cnn": (make_cnn, IMAGES),
    "strided cnn": (lambda: make_cnn(stride=2, bias=False), IMAGES),
    "batch norm": (lambda: nn.Sequential(nn.BatchNorm1d(2), mlp(2, 1, (4,))), TABLE),
    "layer norm": (lambda: nn.Sequential(nn.Linear(2, 4), nn.LayerNorm(4), nn.Linear(4, 1)), TABLE),
    "embedding": (make_embedding, TOKENS),
    "tied": (make_tied, TABLE),
    "frozen": (make_frozen, TABLE),
    "unused layer": (lambda: Custom(lambda s, x: x, 2, unused=nn.Linear(2, 2)), TABLE),
    "in place": (lambda: Custom(lambda s, x: x.mul_(torch.tensor(2.0).add_(1)), 2), TABLE),
    "lazy": (lambda: nn.Sequential(nn.LazyLinear(3), nn.Tanh(), nn.LazyLinear(1)), TABLE),
    "one channel": (lambda: nn.Sequential(mlp(2, 1, (4,)), nn.BatchNorm1d(1)), TABLE),
    "listed twice": (
        lambda: nn.Sequential(*[nn.Linear(2, 2), nn.Tanh()] * 2, nn.Linear(2, 1)),
        TABLE,
    ),
    "clamped in place": (lambda: Custom(clamp_weight, 2), TABLE),
    "transformer": (make_transformer, SERIES),
    "padded embedding": (lambda: make_embedding(padding_idx=0), TOKENS),
    "padding in the last row": (
        lambda: make_embedding(padding_idx=4),
        torch.cat([TOKENS[1:] % 4, TOKENS[:1] * 0 + 4]),
    ),
    "scaled lookups": (lambda: make_embedding(scale_grad_by_freq=True), TOKENS),
}
UNBATCHABLE_NAMES = {"scaled lookups"}
IRREGULAR_MODULES = {
    "lstm": (get_recurrent_factory(nn.LSTM), SERIES),
    "gru": (get_recurrent_factory(nn.GRU), SERIES),
    "branching": (lambda: Custom(lambda s, x: x if s.head.bias > 0 else -x, 2), TABLE),
    "plain tensor": (lambda: Custom(lambda s, x: x * s.gain, 2, gain=torch.randn(2)), TABLE),
    "plain number": (lambda: Custom(lambda s, x: x * s.gain, 2, gain=random.random()), TABLE),
    "random widths": (lambda: mlp(2, 1, (random.randrange(2, 30),)), TABLE),
    "counter": (lambda: Custom(count_calls, 2, call_count=0), TABLE),
    "rebound buffer": (lambda: Custom(rebind_buffer, 2, norm=nn.BatchNorm1d(2)), TABLE),
    "assigned data": (lambda: Custom(assign_data, 2), TABLE),
    "conditional hook": (lambda: Custom(mask_gradient, 2, inner=nn.Linear(2, 2)), TABLE),
    "cumulative average": (
        lambda: nn.Sequential(nn.BatchNorm1d(2, momentum=None), mlp(2, 1, (4,))),
        TABLE,
    ),
    "own generator": (lambda: Custom(add_noise, 2, rng=np.random.default_rng(0)), TABLE),
    "fixed batch size": (lambda: Custom(lambda s, x: x.view(9, 2), 2), TABLE),
    "weight norm": (lambda: nn.utils.parametrizations.weight_norm(nn.Linear(2, 1)), TABLE),
    "spectral norm": (
        lambda: nn.Sequential(
            nn.utils.parametrizations.spectral_norm(nn.Linear(2, 3)), nn.Linear(3, 1)
        ),
        TABLE,
    ),
    "renormed embedding": (lambda: make_embedding(max_norm=0.5), TOKENS),
}


@pytest.mark.parametrize("name", PURE_MODULES)
def test_pure_module_matches_plain_loop(explicit_path, name):
    make, x = PURE_MODULES[name]
    # Some of their biases have no gradient, so Adam would amplify its rounding noise.
    options = {"optimizer": torch.optim.SGD} if name in ("transformer", "one channel") else {}
    ensemble = assert_matches_plain_loop(make, x, Y, 5, **options, **explicit_path.options)
    if name in UNBATCHABLE_NAMES and explicit_path.custom_name == "batched":
        assert ensemble.training_path.name == "plain"
    else:
        explicit_path.assert_taken(ensemble)


@pytest.mark.parametrize("name", IRREGULAR_MODULES)
def test_irregular_module_matches_plain_loop(train, name):
    make, x = IRREGULAR_MODULES[name]
    assert_matches_plain_loop(make, x, Y, train=train)


def test_replay_of_wide_float32_layers_matches_plain_loop():
    recorder, x = (
        InitialStateRecorder(),
        torch.randn(200, 2, generator=torch.Generator().manual_seed(0)),
    )
    make, make_sgd = (
        lambda: mlp(2, 1, (128, 160), activation=nn.Tanh),
        partial(torch.optim.SGD, lr=0.1),
    )
    ensemble = fit(make, x, x[:, :1] ** 2, recorder, members=2, steps=8, optimizer=make_sgd)
    run_plain_loop(
        recorder.networks[1], lambda f: (f(x) - x[:, :1] ** 2).square().mean(), 8, make_sgd
    )
    assert_same_state(ensemble.member(1), recorder.networks[1], 1e-5)
    assert ensemble.training_path.name == "replayed"


def test_shared_trainable_layer_is_copied_and_not_modified():
    backbone = nn.Linear(2, 3)
    before = backbone.weight.clone()
    ensemble = assert_matches_plain_loop(lambda: nn.Sequential(backbone, nn.Linear(3, 1)), TABLE, Y)
    assert torch.equal(backbone.weight, before)
    assert not torch.equal(ensemble.member(0)[0].weight, ensemble.member(1)[0].weight)
    assert type(ensemble.member(0)) is nn.Sequential


def make_gated():
    network = Custom(lambda s, x: x + s.gate.detach() * x.mean(0) + s.gate, 2)
    network.gate = nn.Parameter(torch.zeros(()))
    return network


def evaluate_with_table_statistics(f, points):
    table = f[:2](TABLE)
    z = (f[:2](points) - table.mean(0)) / (table.var(0, correction=0) + f[2].eps).sqrt()
    return f[3](z * f[2].weight + f[2].bias)


@pytest.mark.parametrize(
    ("make", "at_points"),
    [
        (
            lambda: nn.Sequential(nn.Linear(2, 3), nn.Tanh(), nn.BatchNorm1d(3), nn.Linear(3, 1)),
            evaluate_with_table_statistics,
        ),
        (lambda: Custom(lambda s, x: x - x.mean(0), 2), lambda f, points: f(points)),
        (make_gated, lambda f, points: f(points)),
    ],
)
def test_repulsive_points_are_excluded_from_batch_statistics(path, make, at_points):
    recorder, pool = InitialStateRecorder(), FromPool(TABLE + 5)
    method = Repulsive(lambda p: 0 * p[:, :1], pool, n_points=4, weight=1, bandwidth=2)
    ensemble = fit(
        make, TABLE, Y, [method, recorder], members=2, steps=8, dtype=torch.float64, **path.options
    )

    def loss(f):
        similarity = torch.exp(-at_points(f, ensemble.draws["points"][1]).square() / 8).mean()
        return (f(TABLE) - Y).square().mean() + similarity

    run_plain_loop(recorder.networks[1], loss, 8)
    assert_same_state(ensemble.member(1), recorder.networks[1])


@pytest.mark.filterwarnings("ignore::repulsive.IdleWarning")
def test_reference_in_train_mode_is_not_modified():
    reference = nn.Sequential(nn.BatchNorm1d(2), nn.Linear(2, 1))
    fit(lambda: mlp(2, 1), TABLE, Y, Repulsive(reference, FromPool(TABLE)), members=1, steps=1)
    assert reference.training
    assert reference[0].num_batches_tracked == 0
