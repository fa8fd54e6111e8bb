"""Time ``fit`` beside its alternatives, then every other interface. Run it on a quiet machine."""

import argparse
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from functools import partial
from typing import Any

import numpy as np
import torch

from benchmarks import interfaces, networks, study, trainers
from benchmarks.jax_trainer import jax_scan
from benchmarks.trainers import CORES, Job
from repulsive import Ensemble

REPEATS = 2
JOBS = {  # members, rows, columns, batch, points, width, steps
    "paper, 50 members": Job(50, 10, 1, 10, 20, 64, 5000),
    "paper, 500 members": Job(500, 10, 1, 10, 1, 64, 2000),
    "one member": Job(1, 10, 1, 10, 20, 64, 5000),
    "1,000 rows": Job(20, 1000, 8, 100, 0, 64, 2000),
    "100,000 rows": Job(20, 100_000, 8, 128, 128, 64, 1500),
    "a million rows, width 32": Job(100, 1_000_000, 20, 128, 0, 32, 2000),
    "width 256": Job(20, 10_000, 8, 256, 256, 256, 200),
    "CNN": Job(50, 43, 0, 4, 5, 0, 500),
    "7 members, width 100": Job(7, 300, 3, 300, 11, 100, 2000),
}
LOOPED_MEMBERS = 2
TIMED_ONCE = "torch.func recipe", "floor", "scikit-learn", "torchensemble"
PATH_JOBS = "paper, 50 members", "1,000 rows"
PATHS = {
    "own module": trainers.own_module,
    "own module, replay=True": partial(trainers.own_module, replay=True),
    "own module, replay=True, Trainer": trainers.stepwise,
    "own module, with a hook": trainers.hooked,
}


def timed(trainer: Callable[..., Any], job: Job, threads: int) -> study.Record:
    """Wall-clock seconds, set-up included, and the members' mean RMSE on training rows."""
    x, y = job.data()
    # A loop's time is proportional to its members, so a few stand for all.
    short = replace(job, members=min(job.members, LOOPED_MEMBERS))
    run = short if trainer in (trainers.plain_loop, trainers.hooked) else job
    torch.set_num_threads(threads)
    start = time.perf_counter()
    predict = trainer(run, x, y)
    row = {"threads": threads, "seconds": (time.perf_counter() - start) * job.members / run.members}
    if isinstance(predict, Ensemble):
        row["path"] = predict.training_path.name
    if predict is not None:
        errors = np.asarray(predict(x[:1000])) - y[:1000].numpy()
        row["rmse"] = float(np.sqrt((errors**2).mean(1)).mean())
    return row


def contenders(job: Job) -> dict[str, tuple[Callable[..., Any], int]]:
    """Each trainer and its threads. Rivals get one or all, whichever is quicker in trials."""
    rivals = {"plain loop": trainers.plain_loop, "torch.func recipe": trainers.recipe}
    rivals |= {"floor": trainers.floor} if job.width else {}
    if job.rows == 1000:
        rivals |= {"scikit-learn": trainers.bagged_mlps, "torchensemble": trainers.torchensemble}
    trial = replace(job, steps=job.steps // 10)
    for trainer in trainers.ours, *rivals.values():  # First calls import and start workers.
        timed(trainer, replace(job, steps=10), CORES)
    on_all_cores = {"fit": trainers.ours, "JAX": jax_scan}
    return {name: (trainer, CORES) for name, trainer in on_all_cores.items()} | {
        name: (trainer, min([1, CORES], key=lambda n: timed(trainer, trial, n)["seconds"]))
        for name, trainer in rivals.items()
    }


@contextmanager
def busy_process() -> Iterator[None]:
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as process:
        try:
            yield
        finally:
            process.kill()


def time_trainers(job: Job, every_path: bool) -> Iterator[study.Record]:
    field = contenders(job) | {name: (PATHS[name], CORES) for name in PATHS if every_path}
    yield {"trainer": "JAX, first call"} | timed(jax_scan, job, CORES)
    for repeat in range(REPEATS):
        for name, (trainer, threads) in field.items():
            if repeat == 0 or name not in TIMED_ONCE:
                yield {"trainer": name} | timed(trainer, job, threads)
    with busy_process():
        yield {"trainer": "fit, busy machine"} | timed(trainers.ours, job, CORES)


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    rows = []
    for name, job in JOBS.items():
        print(name, flush=True)
        rows += [{"job": name} | row for row in time_trainers(job, name in PATH_JOBS)]
    jobs = {name: asdict(job) for name, job in JOBS.items()}
    study.store("speed", rows, {"jobs": jobs})
    networks.main()
    interfaces.main()


if __name__ == "__main__":
    main()
