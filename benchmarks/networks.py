"""Time ``fit`` and ``Trainer`` on networks that people bring, beside a process for each core."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import torch
from joblib.externals import loky
from torch import Tensor, nn

from benchmarks import study
from benchmarks.architectures import Attending, Branching, Reading, Recurrent, Residual, cnn, hooked
from benchmarks.trainers import CORES
from repulsive import Ensemble, Trainer, fit, mlp

BATCH, ROWS, REPEATS = 64, 2000, 2


@dataclass(frozen=True)
class Work:
    """Adam at 0.001 on the squared error, in batches. ``row`` is the shape of one input."""

    make: Callable[[], nn.Module]
    row: tuple[int, ...]
    members: int
    steps: int

    def data(self) -> tuple[Tensor, Tensor]:
        x = torch.randn(ROWS, *self.row, generator=torch.Generator().manual_seed(0))
        return x, (2 * x.flatten(1)[:, -2:-1]).sin() + x.flatten(1)[:, -1:] / 2

    def batches(self) -> tuple[Tensor, ...]:
        epochs = [torch.randperm(ROWS) for _ in range(1 + self.steps * BATCH // ROWS)]
        return torch.cat(epochs).split(BATCH)[: self.steps]


WORK = {
    "MLP with dropout": Work(partial(mlp, 8, 1, dropout=0.2), (8,), 20, 1000),
    "784-256 MLP": Work(partial(mlp, 784, 1, (256,)), (784,), 10, 400),
    "28 × 28 CNN": Work(partial(cnn, 1, 28, (16, 32)), (1, 28, 28), 8, 100),
    "32 × 32 CNN, BatchNorm": Work(partial(cnn, 3, 32, (32, 64), True), (3, 32, 32), 4, 60),
    "16 × 16 residual CNN": Work(Residual, (3, 16, 16), 4, 200),
    "Transformer layer": Work(Attending, (16, 8), 8, 200),
    "LSTM": Work(Recurrent, (16, 8), 8, 500),
    "GRU": Work(partial(Recurrent, nn.GRU), (16, 8), 8, 300),
    "two LSTMs on tokens": Work(Reading, (20,), 4, 200),
    "MLP, 20 steps": Work(partial(mlp, 8, 1), (8,), 20, 20),
    "MLP with a hook": Work(hooked, (8,), 20, 300),
    "MLP with a branch": Work(Branching, (8,), 8, 400),
}


def ours(work: Work, replay: bool | None = None) -> study.Record:
    ensemble = fit(
        work.make, *work.data(), members=work.members, steps=work.steps, batch_size=BATCH,
        replay=replay, progress=False,
    )  # fmt: skip
    return summary(ensemble, work)


def stepwise(work: Work) -> study.Record:
    trainer, (x, y) = Trainer(work.make, members=work.members, replay=True), work.data()
    for rows in work.batches():
        trainer.step(x[rows], y[rows])
    return summary(trainer.ensemble, work)


def summary(ensemble: Ensemble, work: Work) -> study.Record:
    ending = ensemble.history.error[:, -work.steps // 10 :]
    return {"path": ensemble.training_path.name, "loss": float(ending.mean())}


def share_of_a_core(work: Work, members: int) -> list[float]:
    """A plain loop with fused Adam, on one thread. Returns the losses of its last steps."""
    torch.set_num_threads(1)
    (x, y), ending = work.data(), []
    for _ in range(members):
        network, losses = work.make(), []
        optimiser = torch.optim.Adam(network.parameters(), fused=True)
        for rows in work.batches():
            optimiser.zero_grad()
            loss = nn.functional.mse_loss(network(x[rows]), y[rows])
            loss.backward()
            optimiser.step()
            losses.append(loss.item())
        ending += losses[-work.steps // 10 :]
    return ending


def process_for_each_core(work: Work) -> study.Record:
    shares = map(len, torch.arange(work.members).tensor_split(CORES))
    pool = loky.get_reusable_executor(CORES, timeout=3600)
    endings = pool.map(partial(share_of_a_core, work), shares)
    return {"loss": float(torch.tensor([loss for own in endings for loss in own]).mean())}


def time_trainers(work: Work, repeats: int = REPEATS) -> Iterator[study.Record]:
    """The rival's processes have started, and both sides have imported all that they need."""
    torch.set_num_threads(CORES)
    trainers = {
        "fit": ours,
        "a process for each core": process_for_each_core,
        "fit, replay=True": partial(ours, replay=True),
        "Trainer, replay=True": stepwise,
    }
    for trainer in trainers.values():
        trainer(replace(work, steps=3))
    for _ in range(repeats):
        for name, trainer in trainers.items():
            start = time.perf_counter()
            yield {"trainer": name} | trainer(work) | {"seconds": time.perf_counter() - start}


def main() -> None:
    rows = [{"job": name} | row for name, work in WORK.items() for row in time_trainers(work)]
    jobs = {name: {"members": work.members, "steps": work.steps} for name, work in WORK.items()}
    study.store("networks", rows, {"jobs": jobs, "batch": BATCH})


if __name__ == "__main__":
    main()
