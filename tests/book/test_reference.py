"""The API reference lists everything, and explains it."""

import importlib
import inspect
import re
from pathlib import Path

import pytest

import repulsive

PAGE = (Path(__file__).parents[2] / "book/api.md").read_text("utf-8")


def entries():
    """Each documented function, class and method whose arguments are shown."""
    directive = r"\.\. auto(\w+):: (?:repulsive\.)?([\w.]+)(\(\))?(?:\n +:members:(.*))?"
    for kind, name, hidden_call, members in re.findall(directive, PAGE):
        if kind == "module":
            module = importlib.import_module(f"repulsive.{name}")
            for own, function in inspect.getmembers(module, inspect.isfunction):
                if function.__module__ == module.__name__ and not own.startswith("_"):
                    yield f"{name}.{own}", function
        elif kind != "exception":
            module, _, own = f"repulsive.{name}".rpartition(".")
            entry = getattr(importlib.import_module(module), own)
            if not hidden_call:
                yield name, entry
            for member in re.findall(r"\w+", members):
                if callable(getattr(entry, member)):
                    yield f"{name}.{member}", getattr(entry, member)


ENTRIES = dict(entries())


def test_every_public_name_is_listed():
    assert set(repulsive.__all__) <= set(re.findall(r"\.\. auto\w+:: (\w+)", PAGE))


@pytest.mark.parametrize("name", ENTRIES)
def test_every_argument_is_explained(name):
    explained = re.findall(r"^    \**(\w+): \S", inspect.getdoc(ENTRIES[name]), re.M)
    assert set(inspect.signature(ENTRIES[name]).parameters) - {"self", *explained} == set()
