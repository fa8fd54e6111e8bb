"""Networks of the kinds that people bring. Each has one output."""

from collections.abc import Callable

from torch import Tensor, nn

from repulsive import mlp


def cnn(channels: int, side: int, widths: tuple[int, ...], normalised: bool = False) -> nn.Module:
    layers: list[nn.Module] = []
    for width in widths:
        layers += [nn.Conv2d(channels, width, 3, padding=1)]
        layers += [nn.BatchNorm2d(width)] * normalised + [nn.ReLU(), nn.MaxPool2d(2)]
        channels, side = width, side // 2
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(channels * side**2, 1))


class Attending(nn.Module):
    def __init__(self, width: int = 64, heads: int = 4) -> None:
        super().__init__()
        self.first, self.last = nn.Linear(8, width), nn.Linear(width, 1)
        self.layer = nn.TransformerEncoderLayer(width, heads, 2 * width, batch_first=True)

    def forward(self, x: Tensor) -> Tensor:
        return self.last(self.layer(self.first(x)).mean(1))


class Recurrent(nn.Module):
    def __init__(self, kind: Callable[..., nn.Module] = nn.LSTM, width: int = 32) -> None:
        super().__init__()
        self.layer, self.last = kind(8, width, batch_first=True), nn.Linear(width, 1)

    def forward(self, x: Tensor) -> Tensor:
        return self.last(self.layer(x)[0][:, -1])


class Residual(nn.Module):
    def __init__(self, width: int = 16) -> None:
        super().__init__()
        self.first, self.last = nn.Conv2d(3, width, 3, padding=1), nn.Linear(width, 1)
        self.block = nn.Sequential()
        for _ in range(2):
            convolution = nn.Conv2d(width, width, 3, padding=1, bias=False)
            self.block += nn.Sequential(nn.ReLU(), convolution, nn.BatchNorm2d(width))

    def forward(self, x: Tensor) -> Tensor:
        hidden = self.first(x)
        return self.last((hidden + self.block(hidden)).relu().mean((2, 3)))


class Reading(nn.Module):
    """It rounds its inputs to tokens, of which 0 is padding."""

    def __init__(self) -> None:
        super().__init__()
        self.words, self.last = nn.Embedding(500, 32, padding_idx=0), nn.Linear(64, 1)
        self.layers = nn.LSTM(32, 64, 2, batch_first=True, dropout=0.1)

    def forward(self, x: Tensor) -> Tensor:
        tokens = (250 + 50 * x).long().clamp(0, 499)
        return self.last(self.layers(self.words(tokens))[0][:, -1])


class Branching(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.body = mlp(8, 1)

    def forward(self, x: Tensor) -> Tensor:
        return self.body(x if x.abs().max() < 100 else x / 100)


def hooked() -> nn.Module:
    network = mlp(8, 1)
    network.register_forward_hook(lambda *_: None)
    return network
