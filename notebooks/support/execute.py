"""Execute chapters, one on each core, and store their outputs."""

import argparse
import os
import platform
import sys
import tempfile
import time
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

import joblib
import matplotlib.font_manager  # noqa: F401  A slow first scan of the fonts would warn in a cell.
import nbformat
from cpuinfo import get_cpu_info
from jupyter_client import AsyncKernelManager
from nbclient import NotebookClient
from nbclient.exceptions import CellExecutionError
from nbformat import NotebookNode

from support import pairs
from support.needs import is_folded
from support.outputs import is_complaint, outputs, ran_cleanly

NOTEBOOKS = Path(__file__).parents[1]
KERNEL = {"display_name": "Python 3 (ipykernel)", "language": "python", "name": "python3"}
PACKAGES = ("repulsive", "torch", "numpy", "scipy", "scikit-learn", "gymnasium")


def execute(notebook: NotebookNode) -> NotebookNode:
    """Run a notebook in a fresh kernel on one thread. An error or a warning raises."""
    start = time.perf_counter()
    environment = os.environ | {"OMP_NUM_THREADS": "1", "TQDM_DISABLE": "1"}
    environment.pop("JPY_SESSION_NAME", None)
    notebook.metadata["kernelspec"] = KERNEL
    with tempfile.TemporaryDirectory() as sockets:
        kernel = AsyncKernelManager(transport="ipc", ip=f"{sockets}/kernel")  # TCP is unencrypted.
        client = NotebookClient(
            notebook, kernel, timeout=None, store_widget_state=False, record_timing=False
        )
        client.execute(cwd=NOTEBOOKS, env=environment, cleanup_kc=True)
    for output in filter(is_complaint, outputs(notebook)):
        raise RuntimeError(f"a cell warned:\n{output.get('text')}")
    for number, cell in enumerate(notebook.cells):
        cell.id = f"cell-{number}"  # Random ones would change at every refresh.
        if is_folded(cell):
            cell.metadata["jupyter"] = {"source_hidden": True}  # JupyterLab folds it too.
    notebook.metadata["run"] = {"seconds": round(time.perf_counter() - start), "machine": machine()}
    return notebook


@cache
def machine() -> dict[str, Any]:
    hardware = {"processor": get_cpu_info().get("brand_raw"), "cores": os.cpu_count()}
    return hardware | {"python": platform.python_version()} | {p: version(p) for p in PACKAGES}


def has_current_outputs(pair: pairs.Pair) -> bool:
    """Whether the stored outputs are whole, and came from the code as it now is."""

    def code(notebook: NotebookNode) -> list[str]:
        return [source for kind, source, _ in pairs.cells(notebook) if kind == "code"]

    stored = pair.notebook
    if not stored or not ran_cleanly(stored):
        return False
    unedited = stored.metadata.get("cells_digest") in (None, pairs.digest(stored))
    return unedited and code(stored) == code(pair.latest())


def update(pair: pairs.Pair, copy: Path | None = None, reuse: bool = False) -> bool:
    """Execute a chapter, and store it in its own files or in the folder ``copy``."""
    name = pair.script_path.stem
    try:
        notebook = pair.latest()
        if not (reuse and has_current_outputs(pair)):
            print(f"{name}: {execute(notebook).metadata.run.seconds} s", flush=True)
        if copy:
            nbformat.write(notebook, copy / pair.notebook_path.name)
        else:
            pair.write(notebook)
    except (CellExecutionError, RuntimeError, FileNotFoundError, pairs.ConflictError) as error:
        print(f"{name} failed: {error}", file=sys.stderr)
        return False
    return True


def chosen(chapters: list[Path], starts: list[str]) -> list[Path]:
    """The chapters whose names start in one of these ways. ``2`` also means ``02``."""
    starts = [start.zfill(2) for start in starts]
    for start in starts:
        if not any(chapter.name.startswith(start) for chapter in chapters):
            sys.exit(f"No chapter in _toc.yml starts with {start!r}.")
    return [chapter for chapter in chapters if chapter.name.startswith(tuple(starts) or "")]


def last_duration(pair: pairs.Pair) -> float:
    return pair.notebook.metadata.get("run", {}).get("seconds", 0) if pair.notebook else 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("chapters", nargs="*", help="their numbers; all by default")
    parser.add_argument("--copy", type=Path, help="write notebooks here, and change no chapter")
    parser.add_argument("--reuse", action="store_true", help="keep outputs that are up to date")
    options = parser.parse_args()
    chapters = chosen([Path(page) for page in pairs.chapters(Path())], options.chapters)
    # The longest go first, so that no core waits at the end.
    passed = joblib.Parallel(-1, prefer="threads", batch_size=1)(
        joblib.delayed(update)(pair, options.copy, options.reuse)
        for pair in sorted(map(pairs.Pair, chapters), key=last_duration, reverse=True)
    )
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
