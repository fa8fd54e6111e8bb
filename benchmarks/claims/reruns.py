"""Running a chapter's experiment with other parameters, so that no second copy of it can drift."""

from pathlib import Path
from typing import Any

import jupytext

from benchmarks import study

NOTEBOOKS = Path(__file__).parents[2] / "notebooks"
SEEDS = range(101, 111)
# Two chapters draw fewer functions in the study, to keep it affordable.
SIZES: dict[str, dict[str, int]] = {
    "02_comparison": {},
    "03_bandwidth": {"MEMBERS": 100},
    "04_four_rooms": {"MEMBERS": 20},
    "05_exploration": {},
}
CHANGES: dict[str, dict[str, dict[str, float]]] = {
    "02_comparison": {"10,000 steps": {"STEPS": 10_000}, "0.3 as a variance": {"NOISE": 0.3**0.5}},
    "03_bandwidth": {"10,000 steps": {"STEPS": 10_000}},
    "04_four_rooms": {"full batches": {"BATCH": 43}},
}


def experiment(chapter: str, **parameters: float) -> study.Record:
    """The ``results`` that a chapter's ``experiment`` cells leave, with its parameters changed."""
    cells = jupytext.read(NOTEBOOKS / f"{chapter}.py").cells
    names: dict[str, Any] = {}

    def execute(tag: str) -> None:
        for cell in cells:
            if tag in cell.metadata.get("tags", ()):
                exec(compile(cell.source, chapter, "exec"), names)

    execute("parameters")
    if unknown := set(parameters) - set(names):
        raise ValueError(f"the parameters of {chapter} do not include {sorted(unknown)}")
    names |= parameters
    execute("experiment")
    return names["results"]


def rerun(chapter: str, seed: int, change: str) -> list[study.Record]:
    changed = CHANGES[chapter][change] if change else {}
    return [{"results": experiment(chapter, SEED=seed, **SIZES[chapter], **changed)}]
