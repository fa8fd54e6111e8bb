"""The build and the helpers of chapters, tried on a book of one chapter in a real kernel."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import nbformat
import pytest
from bs4 import BeautifulSoup
from jupyter_client.manager import run_kernel
from nbclient.exceptions import CellExecutionError
from nbformat.v4 import new_code_cell, new_notebook, new_output

from support.execute import execute
from support.outputs import WIDGET_VIEW

pytestmark = pytest.mark.book
ROOT = Path(__file__).parents[2]
CHAPTER = """# %% [markdown]
# # A chapter
#
# ## A section
#
# [Back up](00_one.ipynb#A-section)

# %%
import matplotlib.pyplot as plt

from support.page import caption, figure, say, table, verdict

say("A sentence.")
figure(plt.figure(), "first", "The first figure.", 'Nothing: "<b>" # at all')
table({"row": {"column": 1.0}})
print("A printed line.")
figure(plt.figure(), "second", "The second figure.", "Nothing again")
plt.plot([1, 2])
plt.show()
caption("third", "The third figure.", "A line")
_ = verdict("C1", "A claim.", paper="P", ours="O", criterion="C", full=0, part=1, holds="3 of 10")
"""
INDEX = "# Front\n\n```{include} generated/claims.txt\n```\n"
CONTENTS = "{format: jb-book, root: book/index, parts: [chapters: [file: notebooks/00_one]]}"


def make(folder, *arguments):
    command = ["make", *arguments, f"ENV={sys.prefix}"]
    environment = {name: value for name, value in os.environ.items() if "MAKE" not in name}
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)


@pytest.fixture(scope="module")
def book(tmp_path_factory):
    """Refreshed, saved from JupyterLab with a widget, duplicated, and then built."""
    folder = tmp_path_factory.mktemp("a folder with spaces")
    for name in "notebooks/support", "book/_static":
        shutil.copytree(ROOT / name, folder / name)
    for name in "Makefile", "_config.yml", "book/references.bib", "notebooks/jupytext.toml":
        shutil.copy(ROOT / name, folder / name)
    written = {"_toc.yml": CONTENTS, "book/index.md": INDEX, "notebooks/00_one.py": CHAPTER}
    for name, text in written.items():
        (folder / name).write_text(text)
    refreshed = make(folder, "refresh")
    assert (refreshed.returncode, refreshed.stderr) == (0, "")

    notebook = nbformat.read(folder / "notebooks/00_one.ipynb", 4)
    widget = {WIDGET_VIEW: {"model_id": "gone"}, "text/plain": "A frozen bar"}
    notebook.cells[1].outputs += [new_output("display_data", data) for data in (widget, {})]
    for name in "00_one", "00_one-Copy1":
        nbformat.write(notebook, folder / f"notebooks/{name}.ipynb")
    built = make(folder, "html")
    assert built.returncode == 0, built.stderr
    return folder


def read(book, page):
    return BeautifulSoup((book / f"_build/html/{page}.html").read_text("utf-8"), "html.parser")


def test_every_output_of_a_cell_is_shown_once_and_in_order(book):
    shown = read(book, "notebooks/00_one").find(class_="cell_output")
    expected = ["A sentence", "first figure", "column", "printed", "second figure", "third figure"]
    assert [shown.text.count(words) for words in expected] == [1] * len(expected)
    assert sorted(expected, key=shown.text.index) == expected
    assert "frozen" not in shown.text
    assert "Fig." not in shown.text, "numbers would clash with the paper's"
    alts = [image["alt"] for image in shown.select("figure img")]
    assert alts == ['Nothing: "<b>" # at all', "Nothing again", "A line"]


def test_a_claim_links_to_its_verdict(book):
    (card,) = read(book, "book/index").select(".claim")
    assert "partly" in card.text and "3 of 10" in card.text
    target = read(book, "notebooks/00_one").find(id=card.a["href"].partition("#")[2])
    assert target.text.split()[:2] == ["C1,", "partly."]


def test_a_new_first_chapter_does_not_become_the_readmes_picture(book):
    assert not (book / "book/key.png").exists()


def test_cleared_outputs_are_computed_in_the_copy(book):
    path = book / "notebooks/00_one.ipynb"
    notebook = nbformat.read(path, 4)
    notebook.cells[1].update(outputs=[], execution_count=None)
    nbformat.write(notebook, path)
    assert make(book, "html").returncode == 0
    assert len(read(book, "notebooks/00_one").select("figure")) == 3
    assert nbformat.read(path, 4) == notebook


def test_set_up_refuses_an_old_python_before_it_makes_anything(tmp_path):
    for name in "Makefile", "pyproject.toml", "constraints.txt":
        shutil.copy(ROOT / name, tmp_path)
    command = ["make", "setup", "ENV=.venv", "PYTHON=false"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode and "3.15 or later" in result.stdout
    assert not (tmp_path / ".venv").exists()


def test_a_warning_fails_a_chapter():
    with pytest.raises(RuntimeError, match="beware"):
        execute(new_notebook(cells=[new_code_cell("import warnings; warnings.warn('beware')")]))


@pytest.fixture(scope="module")
def run():
    """Runs code in a kernel like JupyterLab's, and returns its status and what it displayed."""
    environment = os.environ | {"JPY_SESSION_NAME": "test"}
    environment["PYTHONPATH"] = os.pathsep.join(map(str, [ROOT, ROOT / "notebooks"]))
    environment.pop("TQDM_DISABLE", None)
    with run_kernel(env=environment) as kernel:

        def run(code, reader=True):
            messages = []
            reply = kernel.execute_interactive(
                code, allow_stdin=reader, output_hook=messages.append
            )
            shown = [m["content"]["data"] for m in messages if "display_data" in m["msg_type"]]
            return reply["content"]["status"], shown

        yield run


def test_a_failed_check_tells_a_reader_and_fails_a_test(run):
    code = "from support.page import checks\nwith checks(): assert False"
    status, (note,) = run(code)
    assert status == "ok" and "differ" in note["text/markdown"]
    assert run(code, reader=False) == ("error", [])


def test_an_explorer_is_a_widget_beside_html_that_outlives_it(run):
    _, (html, widget) = run("""
        from matplotlib.figure import Figure
        from support.explorer import Explorer
        Explorer(lambda a: Figure((1, 1)), {"a": [1, 2]}, "Nothing")
    """)
    assert WIDGET_VIEW in widget
    without_scripts = BeautifulSoup(html["text/html"], "html.parser")
    assert without_scripts.img["src"].startswith("data:image")
    assert without_scripts.label.text.split() == ["a", "1"]


def test_a_progress_bar_leaves_nothing_to_save(run):
    _, (bar, erased) = run("""
        import time
        from repulsive.progress import create_progress_bar
        with create_progress_bar("fit", 2, "step", True) as bar:
            time.sleep(3.1)
            bar.update()
    """)
    assert list(bar) == ["text/plain"] and "1/2" in bar["text/plain"]
    assert erased == {}


def test_a_traceback_has_no_escaped_colour_codes():
    notebook = new_notebook(cells=[new_code_cell("len(1)")])
    with pytest.raises(CellExecutionError):
        execute(notebook)
    (error,) = notebook.cells[0].outputs
    text = re.sub(r"\x1b\[[\d;]*m", "", "\n".join(error.traceback))
    assert "----> 1 len(1)\n" in text
