import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="session")
def site(tmp_path_factory):
    """The book's HTML, built from the stored outputs."""
    folder = tmp_path_factory.mktemp("book")
    subprocess.run(["make", "html", f"BUILD={folder}", f"ENV={sys.prefix}"], cwd=ROOT, check=True)
    return folder / "_build" / "html"
