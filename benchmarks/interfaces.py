"""Time and memory of everything that users call besides ``fit``."""

import re
import subprocess
import sys
import tempfile
import time
import timeit
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
import torch
from joblib.externals import loky
from sklearn.datasets import load_digits
from sklearn.ensemble import BaggingRegressor
from sklearn.neural_network import MLPRegressor

from benchmarks import study
from repulsive import Ensemble, RepulsiveClassifier, RepulsiveRegressor, explore, fit, mlp

COLUMNS = 20


def table(rows: int) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(0)
    x = rng.normal(size=(rows, COLUMNS))
    return x, np.sin(2 * x[:, 0]) + x[:, 1] * x[:, 2] + 0.1 * rng.normal(size=rows)


def megabytes(field: str) -> float:
    """From Linux's account of this process. ``getrusage`` would inherit the parent's peak."""
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024e-6


def at_scale(action: str, rows: int) -> study.Record:
    """Seconds, and the peak memory beyond the data. It needs a process of its own."""
    model, (x, y) = RepulsiveRegressor(random_state=0), table(rows)
    if action == "predict with std":
        model.fit(x[:1000], y[:1000])
    return cost_of(lambda: model.fit(x, y) if action == "fit" else model.predict(x, True))


def classifier_at_scale(rows: int) -> study.Record:
    """The same for noisy digits of 28 x 28 pixels, with a pool of half as many."""
    rng, (images, digits) = np.random.default_rng(0), load_digits(return_X_y=True)
    enlarged = images.reshape(-1, 8, 8)[:, np.arange(28) * 2 // 7][..., np.arange(28) * 2 // 7]
    chosen = rng.choice(np.flatnonzero(digits < 5), rows), rng.choice(len(digits), rows // 2)
    x, pool = (
        (12 * enlarged.astype(np.uint8)[own].reshape(-1, 784))
        + rng.integers(60, size=(len(own), 784), dtype=np.uint8)
        for own in chosen
    )
    model = RepulsiveClassifier(random_state=0)
    return cost_of(lambda: model.fit(x, digits[chosen[0]], unlabelled=pool))


def cost_of(call: Callable[[], Any]) -> study.Record:
    before, start = megabytes("VmRSS"), time.perf_counter()
    call()
    return {"seconds": time.perf_counter() - start, "megabytes": megabytes("VmHWM") - before}


def median_time(call: Callable[[], Any], repeats: int = 3) -> float:
    return float(np.median(timeit.repeat(call, number=1, repeat=repeats)))


def one_row_through(members: int) -> Iterator[study.Record]:
    ensemble = fit(lambda: mlp(1, 1), [0, 1], [0, 1], members=members, steps=3)
    unstacked, row = Ensemble(ensemble.members), torch.zeros(1, 1)
    for name, repeats in ("the first time", 1), ("again", 101):
        ours, theirs = (median_time(partial(each, row), repeats) for each in (ensemble, unstacked))
        yield {"call": f"{members} members: one row, {name}", "seconds": ours, "peer": theirs}


def measurements(folder: Path) -> Iterator[study.Record]:
    def command(*words: str) -> Callable[[], Any]:
        root = Path(__file__).parents[1]
        return partial(subprocess.run, words, check=True, capture_output=True, cwd=root)

    for module in "torch", "repulsive":
        seconds = median_time(command(sys.executable, "-c", f"import {module}"), 3)
        yield {"call": f"import {module}", "seconds": seconds}
    for action in "fit", "predict with std":
        for rows in 1000, 100_000, 1_000_000:
            with loky.ProcessPoolExecutor(1) as process:
                cost = process.submit(at_scale, action, rows).result()
            yield {"call": f"regressor: {action}, {rows:,} rows"} | cost
    with loky.ProcessPoolExecutor(1) as process:
        cost = process.submit(classifier_at_scale, 10_000).result()
    yield {"call": "classifier: fit, 10,000 images and 5,000 unlabelled"} | cost
    x, y = table(1_000_000)
    model = RepulsiveRegressor(random_state=0).fit(x[:1000], y[:1000])
    with warnings.catch_warnings(action="ignore"):
        peer = BaggingRegressor(MLPRegressor(hidden_layer_sizes=(64, 64), max_iter=2), 16).fit(
            x[:1000], y[:1000]
        )
    for name, rows, repeats in ("one row", x[:1], 101), ("1,000,000 rows", x, 1):
        ours, theirs = (median_time(partial(m.predict, rows), repeats) for m in (model, peer))
        yield {"call": f"regressor: predict, {name}", "seconds": ours, "peer": theirs}
    yield from one_row_through(500)
    for name, call in ("save", model.save), ("load", model.load):
        yield {"call": f"regressor: {name}", "seconds": median_time(partial(call, folder / "m"))}
    for env, runs in ("repulsive/Line-v0", 1), ("repulsive/Line-v0", 38), ("MountainCar-v0", 1):
        call = partial(explore, partial(gymnasium.make, env), runs=runs, progress=False)
        yield {"call": f"explore: {env}, {runs} × 50 episodes", "seconds": median_time(call, 1)}
    yield {"call": "make html", "seconds": median_time(command("make", "html"), 1)}


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        study.store("interfaces", list(measurements(Path(folder))), {"columns": COLUMNS})


if __name__ == "__main__":
    main()
