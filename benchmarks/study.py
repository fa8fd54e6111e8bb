"""Running a study's independent jobs: in parallel, resumably, and with their provenance."""

import argparse
import json
import os
import platform
import time
from collections.abc import Callable, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

import joblib
import pandas as pd
import torch
from tqdm.auto import tqdm

RESULTS = Path(__file__).parents[1] / "book" / "results"
PACKAGES = ("repulsive", "torch", "numpy", "scipy", "scikit-learn", "gymnasium")
Record = dict[str, Any]


def arguments(description: str | None, **positional: str) -> argparse.Namespace:
    """Parse a study's command line, and point joblib at the workers that it names."""
    parser = argparse.ArgumentParser(description=description)
    for name, meaning in positional.items():
        parser.add_argument(name, type=Path, help=meaning)
    parser.add_argument("--jobs", type=int, default=-1, help="processes; one a core by default")
    parser.add_argument("--dask", metavar="ADDRESS", help="run on this Dask scheduler instead")
    parser.add_argument(
        "--only", nargs="+", default=(), metavar="NAME", help="rerun these methods or tasks alone"
    )
    options = parser.parse_args()
    if options.dask:
        from distributed import Client

        options.client = Client(options.dask)
    joblib.parallel_config("dask" if options.dask else "loky", n_jobs=options.jobs)
    return options


def run(
    name: str,
    function: Callable[..., list[Record]],
    jobs: Sequence[Record],
    settings: Record,
    folder: Path = RESULTS,
    only: Sequence[str] = (),
) -> pd.DataFrame:
    """Store the rows of ``function(**job)`` for every job, in ``NAME.json``.

    Finished jobs wait in a file of their own, so an interrupted study goes on where it stopped.
    With ``only``, a job that has none of those values keeps its stored rows, if it has any.
    """
    folder.mkdir(parents=True, exist_ok=True)
    others = [_labels(job) for job in jobs if not any(value in only for value in job.values())]
    rows, seconds = _stored_rows(folder / f"{name}.json", others if only else [])
    jobs = [job for job in jobs if not any(_belongs(row, _labels(job)) for row in rows)]
    journal = folder / f"{name}.partial.jsonl"
    for job, result in zip(jobs, _finish(journal, function, jobs, settings), strict=True):
        rows += [_labels(job) | row for row in result["rows"]]
        seconds += result["cost"]["seconds"]
    store(name, rows, settings | {"processor_seconds": round(seconds)}, folder)
    journal.unlink()
    return load(name, folder)


def store(name: str, rows: list[Record], settings: Record, folder: Path = RESULTS) -> None:
    """Write rows, one a line, under the settings, machine and versions that produced them."""
    about = json.dumps({"settings": settings, "machine": machine()})
    rounded = json.loads(json.dumps(rows), parse_float=lambda text: float(f"{float(text):.5g}"))
    lines = ",\n".join(json.dumps(row, separators=(",", ":")) for row in rounded)
    draft = folder / f"{name}.draft"
    draft.write_text(f'{{"about": {about},\n"rows": [\n{lines}\n]}}\n')
    draft.replace(folder / f"{name}.json")


def load(name: str, folder: Path = RESULTS) -> pd.DataFrame:
    """A stored study. Its settings and machine are in ``attrs``."""
    stored = json.loads((folder / f"{name}.json").read_text())
    rows = pd.DataFrame(stored["rows"])
    rows.attrs = stored["about"]
    return rows


def machine() -> Record:
    """The hardware and the versions in use."""
    from cpuinfo import get_cpu_info

    hardware = {"processor": get_cpu_info().get("brand_raw"), "cores": os.cpu_count()}
    return hardware | {"python": platform.python_version()} | {p: version(p) for p in PACKAGES}


def _labels(job: Record) -> Record:
    """A list in a job is a batch, whose rows each say which of its items they belong to."""
    return {name: value for name, value in job.items() if not isinstance(value, list)}


def _belongs(row: Record, labels: Record) -> bool:
    return all(row.get(name) == value for name, value in labels.items())


def _stored_rows(path: Path, jobs: list[Record]) -> tuple[list[Record], float]:
    """The stored rows of these jobs, and their share of the study's cost, by their number."""
    if not (jobs and path.exists()):
        return [], 0
    stored = json.loads(path.read_text())
    rows = [row for row in stored["rows"] if any(_belongs(row, labels) for labels in jobs)]
    return rows, stored["about"]["settings"]["processor_seconds"] * len(rows) / len(stored["rows"])


def _finish(
    journal: Path, function: Callable[..., list[Record]], jobs: Sequence[Record], settings: Record
) -> list[Record]:
    """Every job's rows and cost. Only the jobs that the journal lacks are run."""
    keys = [json.dumps([job, settings], sort_keys=True) for job in jobs]
    lines = journal.read_text().splitlines() if journal.exists() else []
    done = dict(json.loads(line) for line in lines if line.endswith("}}]"))  # Whole lines only.
    waiting = [(key, job) for key, job in zip(keys, jobs, strict=True) if key not in done]
    results = joblib.Parallel(return_as="generator_unordered", batch_size=1)(
        joblib.delayed(_on_one_thread)(function, key, job) for key, job in waiting
    )
    with journal.open("a") as file:
        for key, result in tqdm(results, journal.name.partition(".")[0], len(waiting)):
            line = json.dumps([key, result], default=lambda value: value.tolist())
            print(f"\n{line}", end="", file=file, flush=True)
            done[key] = json.loads(line)[1]
    return [done[key] for key in keys]


def _on_one_thread(
    function: Callable[..., list[Record]], key: str, job: Record
) -> tuple[str, Record]:
    threads, start = torch.get_num_threads(), time.process_time()
    torch.set_num_threads(1)
    try:
        return key, {"rows": function(**job), "cost": {"seconds": time.process_time() - start}}
    finally:
        torch.set_num_threads(threads)
