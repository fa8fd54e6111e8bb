import re
import subprocess
import sys
from pathlib import Path

import pytest
from matplotlib.figure import Figure

from support import pairs
from support.explorer import Explorer
from support.intervals import assert_alike
from support.outputs import ran_cleanly
from support.page import typeset

ROOT = Path(__file__).parents[2]
CHAPTERS = pairs.chapters(ROOT)


@pytest.mark.parametrize("chapter", CHAPTERS)
def test_a_pair_is_in_step_and_was_executed(chapter):
    pair = pairs.Pair(ROOT / chapter)
    assert pairs.cells(pair.script) == pairs.cells(pair.notebook), "run `make refresh`"
    # nbval does not compare the outputs of cells that never ran.
    assert ran_cleanly(pair.notebook), "run `make refresh`"


@pytest.mark.parametrize("chapter", CHAPTERS)
def test_a_chapter_reads_well_outside_the_book(chapter):
    pair = pairs.Pair(ROOT / chapter)
    myst = r"\{[a-z:-]+\}`|(```|:::)\{|\$\$ *\(|^\(.*\)=$"
    for kind, source, tags in pairs.cells(pair.script):
        assert "remove-cell" not in tags
        assert kind != "markdown" or not re.search(myst, source, re.M)
        assert kind != "code" or not re.search("^assert ", source, re.M), "use `with checks():`"
    assert pair.script_path.read_text("utf-8").startswith("# %%"), "a save would drop this header"


def test_the_first_example_runs():
    names = {}
    exec(re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text("utf-8"), re.S)[1], names)
    low, y, high = names["low"], names["y"][400:], names["high"]
    assert low.shape == (42,)
    assert ((low < y) & (y < high)).mean() > 0.8


@pytest.mark.parametrize(
    ("folder", "other"), [("benchmarks", "support"), ("notebooks/support", "benchmarks")]
)
def test_the_studies_and_the_books_helpers_import_nothing_of_each_other(folder, other):
    for path in (ROOT / folder).rglob("*.py"):
        imports = re.findall(r"^ *(?:from|import) .*", path.read_text("utf-8"), re.M)
        assert not re.search(rf"\b({other}|notebooks)\b", "\n".join(imports)), path


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("-1.5, (-2) and |-3", "−1.5, (−2) and |−3"),
        ("-0.00, −0.0, -0% and -0.01.", "0.00, 0.0, 0% and −0.01."),
        (
            "1e-05, 2-3, top-5, |:--|, `x = -1`, $-0.0$",
            "1e-05, 2-3, top-5, |:--|, `x = -1`, $-0.0$",
        ),
    ],
)
def test_numbers_have_one_kind_of_minus(text, shown):
    assert typeset(text) == shown


def test_importing_loads_nothing_heavy():
    code = "import sys, repulsive; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"matplotlib", "IPython", "ipywidgets", "sklearn", "pandas"} & set(loaded)


def test_an_explorer_follows_its_sliders_and_escapes_text():
    def draw(a, b):
        drawing = Figure((1, 1))
        drawing.text(0, 0, f"{a} {b}")
        return drawing

    explorer = Explorer(draw, {"<b>": [1, 2], "b": [3, 4, 5]}, '"><i>')
    explorer.sliders[0].value, explorer.sliders[1].value = 2, 4
    assert explorer.picture.value == Explorer(draw, {"a": [2], "b": [4]}, "").picture.value
    assert not re.search("<[bi]>", explorer.html())


def test_a_stale_study_is_noticed():
    assert_alike([1.0, 2.1, 2.9], [1, 2, 3], slack=0.01)
    with pytest.raises(AssertionError, match="stale"):
        assert_alike([1.5, 2.6, 3.4], [1, 2, 3], slack=0.01)
