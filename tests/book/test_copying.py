"""What a reader takes from the built pages: their visible code, and their notebooks."""

import os
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import nbformat
import pytest
import torch
from bs4 import BeautifulSoup

from support import pairs

pytestmark = pytest.mark.book
ROOT = Path(__file__).parents[2]
CHAPTERS = pairs.chapters(ROOT)
SELF_CONTAINED = [page for page in CHAPTERS if re.search("_idea|_your_|_extending", page)]


def article(site, page):
    return BeautifulSoup((site / f"{page}.html").read_text("utf-8"), "html.parser").article


def visible_code(page):
    """The Python that a reader sees without unfolding anything, apart from outputs."""
    blocks = page.select(":is(.highlight-ipython3, .highlight-python) pre")
    hidden = page.select(":is(details, .cell_output) pre")
    return "\n".join(b.get_text() for b in blocks if not any(b is other for other in hidden))


def run_alone(code, packages, folder):
    """Run code outside the checkout, with nothing but the library and these packages."""
    shutil.copytree(ROOT / "repulsive", folder / "library" / "repulsive")
    (folder / "copied.py").write_text(code, "utf-8")
    required = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    runner = Path(__file__).with_name("only_installed.py")
    python = [sys.executable, "-I", "-W", "default"]
    command = [*python, runner, "copied.py", folder / "library", *required, *packages]
    environment = os.environ | {"MPLBACKEND": "agg"}
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)


@pytest.mark.parametrize("chapter", SELF_CONTAINED)
def test_the_visible_code_runs_with_what_its_page_says_to_install(site, chapter, tmp_path):
    page = article(site, chapter)
    command = re.search(
        r"on its own after pip install \.(.*) there", page.find(class_="needs").text
    )
    assert command, "the visible code imports from `support` or `benchmarks`"
    drew = "import matplotlib.pyplot as plt; assert plt.get_fignums(), 'it drew no plot'"
    result = run_alone(f"{visible_code(page)}\n{drew}", command[1].split(), tmp_path)
    assert result.returncode == 0, result.stderr
    assert "Warning" not in result.stderr


def test_the_pretrained_code_runs_with_a_stand_in_for_transformers(site, tmp_path):
    page = article(site, "notebooks/17_pretrained_models")
    assert "after pip install . transformers there" in page.find(class_="needs").text
    stand_in = (ROOT / "notebooks/support/stand_in.py").read_text("utf-8")
    code = visible_code(page).replace("from transformers import AutoModel, AutoTokenizer", stand_in)
    check = "torch.testing.assert_close(logits, repelled(tokenize(requests)))"
    result = run_alone(f"{code}\n{check}", [], tmp_path)
    assert result.returncode == 0, result.stderr
    assert "Warning" not in result.stderr


def test_the_readme_examples_run_without_warnings(tmp_path):
    examples = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text("utf-8"), re.S)
    result = run_alone("\n".join(examples), [], tmp_path)
    assert result.returncode == 0, result.stderr
    assert "Warning" not in result.stderr
    assert list(tmp_path.glob("*.safetensors"))


@pytest.mark.parametrize("module", ["pandas", "support"])
def test_code_run_alone_has_nothing_else_in_reach(module, tmp_path):
    assert f"No module named '{module}'" in run_alone(f"import {module}", [], tmp_path).stderr


@pytest.mark.parametrize("chapter", CHAPTERS)
def test_the_visible_code_defines_every_name_that_it_uses(site, chapter):
    check = [sys.executable, "-m", "ruff", "check", "--isolated", "--select=F821", "-"]
    code = visible_code(article(site, chapter))
    result = subprocess.run(check, input=code, capture_output=True, encoding="utf-8")
    assert result.returncode == 0, result.stdout


@pytest.mark.parametrize("chapter", CHAPTERS)
def test_a_chapter_downloads_whole_and_says_what_it_needs(site, chapter):
    link = article(site, chapter).select_one(".needs a[download]")
    downloaded = nbformat.read(site / "notebooks" / link["href"], 4)
    stored = nbformat.read(ROOT / f"{chapter}.ipynb", 4)
    assert "pip install" in downloaded.cells[0].source
    assert pairs.cells(downloaded)[1:] == pairs.cells(stored)[1:]


def test_the_plain_loop_learns_the_same_from_either_shape_of_targets(site):
    code = visible_code(article(site, "notebooks/01_idea"))
    names = {"torch": torch}
    exec(re.search(r"^def train\(.*?return f$", code, re.S | re.M)[0], names)
    x = torch.linspace(-1, 1, 8)[:, None]
    for y in x, x[:, 0]:
        f = torch.nn.Linear(1, 1)
        torch.nn.init.constant_(f.weight, 0.8)
        torch.nn.init.zeros_(f.bias)
        names["train"](f, torch.zeros_like, x, y, x, weight=0, sigma=1, steps=600)
        assert f.weight.item() == pytest.approx(1, abs=0.01)
