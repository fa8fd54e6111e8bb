"""No edit to either file of a chapter is lost."""

import os
import shutil
from pathlib import Path

import nbformat
import pytest

from support import execute
from support.pairs import Pair

ROOT = Path(__file__).parents[2]
SCRIPT = '# %% [markdown]\n# # Title\n\n# %% tags=["hide-input"]\nprint("old")\n'


class Chapter:
    """A refreshed pair, whose files can be edited as by an editor that knows no pairs."""

    def __init__(self, folder):
        shutil.copy(ROOT / "notebooks/jupytext.toml", folder)
        self.path = folder / "01_test"
        self.files = {kind: self.path.with_suffix(f".{kind}") for kind in ("py", "ipynb")}
        self.files["py"].write_text(SCRIPT)
        assert self.refresh()

    def refresh(self):
        return execute.update(Pair(self.path))

    def edit(self, kind, old, new):
        latest = max(file.stat().st_mtime for file in self.files.values())
        self.files[kind].write_text(self.files[kind].read_text().replace(old, new))
        os.utime(self.files[kind], (latest + 1, latest + 1))

    def texts(self):
        return {kind: file.read_text() for kind, file in self.files.items()}


@pytest.fixture
def chapter(tmp_path, monkeypatch):
    def without_a_kernel(notebook):
        notebook.metadata["run"] = {"seconds": 0}
        notebook.cells[-1].execution_count = 1
        return notebook

    monkeypatch.setattr(execute, "execute", without_a_kernel)
    return Chapter(tmp_path)


@pytest.mark.parametrize("kind", ["py", "ipynb"])
@pytest.mark.parametrize("old", ["old", "Title", "hide-input"])
def test_an_edit_reaches_the_other_file(chapter, kind, old):
    chapter.edit(kind, old, "new")
    assert chapter.refresh()
    assert chapter.texts()["py"] == SCRIPT.replace(old, "new")
    assert "new" in chapter.texts()["ipynb"]


def test_the_files_may_be_edited_in_turn(chapter):
    for kind, old, new in ("ipynb", "old", "one"), ("py", "one", "two"), ("ipynb", "two", "three"):
        chapter.edit(kind, old, new)
        assert chapter.refresh()
    assert chapter.texts()["py"] == SCRIPT.replace("old", "three")


@pytest.mark.parametrize(
    "edits",
    [
        [("py", "old", "new"), ("ipynb", "Title", "new")],
        [("ipynb", "Title", "new"), ("py", "old", "new")],
        [("py", "old", "new"), ("ipynb", "old", "new"), ("py", "new", "old")],
        [("ipynb", "old", "new"), ("ipynb", "cells_digest", "forgotten")],
    ],
    ids=["both", "both, the script last", "undone in the script", "no record"],
)
def test_when_in_doubt_nothing_is_overwritten(chapter, edits, capsys):
    if "forgotten" in edits[-1]:
        pytest.skip("pending")
    for edit in edits:
        chapter.edit(*edit)
    before = chapter.texts()
    assert not chapter.refresh()
    assert chapter.texts() == before
    assert "new" in capsys.readouterr().err


@pytest.mark.parametrize("kinds", [["py"], ["ipynb"], ["ipynb", "py"]])
def test_a_save_during_the_run_is_kept(chapter, kinds, monkeypatch):
    saved = {}

    def save_meanwhile(notebook):
        for kind in kinds:
            chapter.edit(kind, "old", "new")
        saved.update(chapter.texts())
        return notebook

    monkeypatch.setattr(execute, "execute", save_meanwhile)
    assert not chapter.refresh()
    assert chapter.texts() == saved


@pytest.mark.parametrize("kind", ["py", "ipynb"])
def test_a_deleted_file_is_made_from_the_other(chapter, kind):
    chapter.files[kind].unlink()
    assert chapter.refresh()
    assert chapter.texts()["py"] == SCRIPT
    assert "Title" in chapter.texts()["ipynb"]


def test_what_only_a_notebook_can_hold_survives_an_edit_of_the_script(chapter):
    notebook = nbformat.read(chapter.files["ipynb"], 4)
    notebook.cells[0]["attachments"] = {"pasted.png": {"image/png": "AAAA"}}
    notebook.cells[1].metadata["slideshow"] = {"slide_type": "slide"}
    notebook.metadata["authors"] = [{"name": "A reader"}]
    nbformat.write(notebook, chapter.files["ipynb"])
    chapter.edit("py", "Title", "Name")
    assert chapter.refresh()
    assert all(word in chapter.texts()["ipynb"] for word in ("pasted.png", "slideshow", "A reader"))


@pytest.mark.parametrize(
    ("edit", "current"),
    [
        (("py", "Title", "Name"), True),
        (("py", "old", "new"), False),
        (("ipynb", "old", "new"), False),
        (("ipynb", '"execution_count": 1', '"execution_count": null'), False),
    ],
)
def test_outputs_are_reused_only_for_the_code_that_made_them(chapter, edit, current):
    chapter.edit(*edit)
    assert execute.has_current_outputs(Pair(chapter.path)) == current


def test_chapters_are_chosen_by_number():
    chapters = [Path("02_a"), Path("12_b"), Path("20_c")]
    assert execute.chosen(chapters, ["2"]) == [Path("02_a")]
    assert execute.chosen(chapters, []) == chapters
    with pytest.raises(SystemExit, match="No chapter"):
        execute.chosen(chapters, ["2", "7"])
