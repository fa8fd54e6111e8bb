"""Networks large enough for the replay's own kernels, against the plain loop."""

from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import (
    InitialStateRecorder,
    assert_matches_plain_loop,
    assert_same_state,
    draw_normal,
    run_plain_loop,
)
from torch import nn

from repulsive import Trainer, fit
from repulsive.engine import replay, selection
from repulsive.engine.convolutions import CONVOLUTIONS
from repulsive.engine.executors import compile_calls

SGD = partial(torch.optim.SGD, lr=0.001)


class ImageNetwork(nn.Module):
    def __init__(self, middle):
        super().__init__()
        self.first, self.second = nn.Conv2d(2, 4, 3, padding=1), nn.Conv2d(4, 4, 3, padding=1)
        self.middle, self.last = middle, nn.LazyLinear(1)

    def forward(self, x):
        hidden = self.first(x)
        hidden = self.second(hidden.relu()).add_(hidden)
        return self.last(self.middle(hidden).view(len(x), -1))


class Overwriting(nn.Module):
    def forward(self, x):
        x = x.tanh() * 1
        x[:, :2] = 0
        return x * x.mean((2, 3), keepdim=True) + x.view(len(x), 2, 2 * x.shape[2], -1).view_as(x)


MIDDLE_LAYERS = [
    *(partial(layer_class, 2, padding=1) for layer_class in (nn.MaxPool2d, nn.AvgPool2d)),
    *(partial(nn.BatchNorm2d, 4), partial(nn.GroupNorm, 2, 4), nn.GELU, Overwriting),
    *(partial(nn.Conv2d, 4, 4, 1, groups=groups, bias=False) for groups in (1, 4)),
    partial(nn.ConvTranspose2d, 4, 4, 2, stride=2),
    lambda: nn.Sequential(nn.Conv2d(4, 4, 1, stride=2), nn.ReLU(inplace=True)),
]


@settings(max_examples=15)
@given(st.lists(st.sampled_from(MIDDLE_LAYERS), max_size=3))
def test_per_member_replay_of_convolutions_matches_plain_loop(layers):
    def make():
        network = ImageNetwork(nn.Sequential(*(layer() for layer in layers)))
        network(torch.zeros(2, 2, 6, 6))
        return network

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(selection, "_MAX_BATCHED_BYTES", 0)
        x = draw_normal(5, 2, 6, 6)
        ensemble = assert_matches_plain_loop(
            make, x, x[:, 0, 0, :1], 5, 1e-7, optimizer=SGD, replay=True
        )
    assert ensemble.training_path.name == "replayed"


def test_large_convolutions_use_channels_last(monkeypatch):
    recorded = []
    monkeypatch.setattr(
        replay, "compile_calls", lambda calls: recorded.extend(calls) or compile_calls(calls)
    )
    x = draw_normal(64, 2, 24, 24).float()
    fit(lambda: ImageNetwork(nn.ReLU()), x, x[:, 0, 0, :1], members=2, steps=3, replay=True)
    images = [call.arguments["input"] for call in recorded if call.operator in CONVOLUTIONS]
    assert len(images) == 8
    assert all(image.is_contiguous(memory_format=torch.channels_last) for image in images)


class RecurrentNetwork(nn.Module):
    def __init__(self, layer_class, **options):
        super().__init__()
        self.layer, self.last = layer_class(2, 4, batch_first=True, **options), nn.Linear(4, 1)

    def forward(self, x):
        return self.last(self.layer(x)[0][:, -1, :4])


@pytest.mark.parametrize("layer_class", [nn.LSTM, nn.GRU, nn.RNN])
@pytest.mark.parametrize("options", [{}, {"num_layers": 2, "bidirectional": True}])
def test_recurrent_layers_are_replayed(layer_class, options):
    make, x, recorder = (
        partial(RecurrentNetwork, layer_class, **options),
        draw_normal(6, 3, 2).float(),
        InitialStateRecorder(),
    )
    trainer = Trainer(make, members=2, replay=True)
    for _ in range(8):
        trainer.step(x, x[:, 0, :1])
    for ensemble in (
        fit(make, x, x[:, 0, :1], recorder, members=2, steps=8, replay=True),
        trainer.ensemble,
    ):
        assert ensemble.training_path.name == "replayed"
        clone = make()
        clone.load_state_dict(recorder.networks[1].state_dict())
        run_plain_loop(clone, lambda f: (f(x) - x[:, 0, :1]).square().mean(), 8)
        assert_same_state(ensemble.member(1), clone, 1e-5)
        torch.testing.assert_close(ensemble(x)[1], clone(x))


class MaskedAttention(nn.Module):
    """The first position is masked from every key."""

    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(2, 4), nn.Linear(12, 1)

    def forward(self, x):
        hidden, mask = self.first(x), torch.ones(3, 3).tril(-1).bool()
        attended = nn.functional.scaled_dot_product_attention(hidden, hidden, hidden, mask)
        return self.last(attended.flatten(1))


def test_replay_of_fully_masked_attention_matches_plain_loop():
    x = draw_normal(6, 3, 2)
    assert (
        assert_matches_plain_loop(MaskedAttention, x, x[:, 0, :1], replay=True).training_path.name
        == "replayed"
    )


SIZES = st.sampled_from([1, 8, 30, 131])


@given(st.sampled_from([1, 9]), SIZES, SIZES, SIZES, st.booleans(), st.booleans())
def test_replayed_product_matches_matmul(count, rows, inner, columns, transpose_a, transpose_b):
    a = draw_normal(count, inner, rows).mT if transpose_a else draw_normal(count, rows, inner)
    b = draw_normal(count, columns, inner).mT if transpose_b else draw_normal(count, inner, columns)
    recording = replay.Recording(lambda: [a.bmm(b)], lambda: None)
    a.add_(1)
    recording.replay()
    torch.testing.assert_close(recording.outputs[0], a @ b)
