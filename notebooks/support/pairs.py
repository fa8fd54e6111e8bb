"""A chapter's two files, either of which may be edited. No edit is ever overwritten.

When both are written, the notebook records a digest of the cells. If they differ later, that tells
which one was edited.
"""

import difflib
import hashlib
import json
from pathlib import Path

import jupytext
import nbformat
import yaml
from jupytext.combine import combine_inputs_with_outputs
from jupytext.config import load_jupytext_config
from nbformat import NotebookNode

Cells = list[tuple[str, str, list[str]]]


class ConflictError(Exception):
    """Writing a pair would lose an edit."""


def chapters(root: Path) -> list[str]:
    """The pages in the table of contents that are notebooks, such as ``notebooks/01_idea``."""
    parts = yaml.safe_load((root / "_toc.yml").read_text("utf-8"))["parts"]
    pages = [chapter["file"] for part in parts for chapter in part["chapters"]]
    return [page for page in pages if page.startswith("notebooks/")]


def cells(notebook: NotebookNode) -> Cells:
    """What the two files have in common."""
    return [(c.cell_type, c.source.strip(), c.metadata.get("tags", [])) for c in notebook.cells]


def digest(notebook: NotebookNode) -> str:
    return hashlib.sha256(json.dumps(cells(notebook)).encode()).hexdigest()[:16]


class Pair:
    """The ``.py`` and ``.ipynb`` files of a chapter, as they were when this was made."""

    def __init__(self, chapter: Path) -> None:
        self.script_path, self.notebook_path = Path(f"{chapter}.py"), Path(f"{chapter}.ipynb")
        self.config = load_jupytext_config(str(self.script_path))
        self.script, self.notebook = self._read()

    def latest(self) -> NotebookNode:
        """The cells with every edit, beside the stored outputs and metadata."""
        if not self.script and not self.notebook:
            raise FileNotFoundError(f"there is no {self.script_path}")
        if not self.script or not self.notebook:
            return self.script or self.notebook
        agreed = self.notebook.metadata.get("cells_digest")
        if self.notebook.metadata.get("run") and not agreed:
            agreed = digest(self.notebook)
        if cells(self.script) == cells(self.notebook) or digest(self.notebook) == agreed:
            return combine_inputs_with_outputs(self.script, self.notebook, "py:percent")
        # A script that is newer, yet has the agreed cells, may have had an edit undone in it.
        script_is_older = self.script_path.stat().st_mtime <= self.notebook_path.stat().st_mtime
        if digest(self.script) == agreed and script_is_older:
            return self.notebook
        raise ConflictError(
            f"both files may have been edited, so neither was changed.\n{self._difference()}\n"
            "Put what you want to keep in one of them, delete the other, and try again."
        )

    def write(self, notebook: NotebookNode) -> None:
        """Store a notebook in both files, unless either was edited since it was read."""
        for before, now in zip((self.script, self.notebook), self._read(), strict=True):
            if (before and cells(before)) != (now and cells(now)):
                raise ConflictError("it was edited while it ran, so nothing was stored. Try again.")
        notebook.metadata["cells_digest"] = digest(notebook)
        if not self.script or cells(self.script) != cells(notebook):
            _replace(self.script_path, self._as_script(notebook))
        _replace(self.notebook_path, nbformat.writes(notebook) + "\n")

    def _read(self) -> tuple[NotebookNode | None, NotebookNode | None]:
        script, notebook = self.script_path, self.notebook_path
        return (
            jupytext.read(script, fmt="py:percent", config=self.config)
            if script.exists()
            else None,
            nbformat.read(notebook, 4) if notebook.exists() else None,
        )

    def _as_script(self, notebook: NotebookNode) -> str:
        return jupytext.writes(notebook, "py:percent", config=self.config)

    def _difference(self) -> str:
        old, new = (self._as_script(file).splitlines() for file in (self.script, self.notebook))
        names = self.script_path.name, self.notebook_path.name
        return "\n".join(difflib.unified_diff(old, new, *names, n=1, lineterm=""))


def _replace(path: Path, text: str) -> None:
    """Write at once, so that an editor never reads half a file."""
    draft = path.with_name(f".{path.name}.draft")
    draft.write_text(text, "utf-8")
    draft.replace(path)
