"""constraints.txt, and the script that generates it."""

import tomllib
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from scripts.write_constraints import HEADER, format_constraints, list_requirements

ROOT = Path(__file__).parents[1]


def read_pins():
    lines = (ROOT / "constraints.txt").read_text("utf-8").splitlines()
    return dict(line.split("==") for line in lines if not line.startswith("#"))


def test_every_requirement_is_pinned_within_its_range():
    pins = read_pins()
    pyproject = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))
    for requirement in map(Requirement, list_requirements(pyproject)):
        if not requirement.marker or requirement.marker.evaluate():
            assert pins[canonicalize_name(requirement.name)] in requirement.specifier, requirement


def test_the_dependencies_of_installed_pins_are_pinned():
    pins = read_pins()
    dependencies = {
        canonicalize_name(requirement.name)
        for name in pins
        for distribution in metadata.distributions(name=name)
        for requirement in map(Requirement, distribution.requires or ())
        if not requirement.marker
    }
    assert "traitlets" in dependencies
    assert dependencies - pins.keys() == set()


def test_pins_are_sorted_and_have_no_local_version():
    versions = {"torch": "2.16.0+cpu", "Jupyter_Core": "5.9.1"}
    report = {"install": [{"metadata": {"name": n, "version": v}} for n, v in versions.items()]}
    assert format_constraints(report) == f"{HEADER}\njupyter-core==5.9.1\ntorch==2.16.0\n"
