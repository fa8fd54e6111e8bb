"""Run a script as if only some distributions, and what they require, were installed.

Usage: python -I only_installed.py SCRIPT LIBRARY_FOLDER DISTRIBUTION...
"""

import runpy
import sys
from importlib import metadata
from importlib.machinery import PathFinder

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name


def with_requirements(wanted):
    found, waiting = set(), [Requirement(text) for text in wanted]
    while waiting:
        requirement = waiting.pop()
        name = canonicalize_name(requirement.name)
        if name not in found and (not requirement.marker or requirement.marker.evaluate()):
            found.add(name)
            for distribution in metadata.distributions(name=name):
                waiting += map(Requirement, distribution.requires or ())
    return found


script, library, *wanted = sys.argv[1:]
installed = with_requirements(wanted)
absent = {"benchmarks", "notebooks", "support"} | {
    module
    for module, owners in metadata.packages_distributions().items()
    if not installed & set(map(canonicalize_name, owners))
}


class Finder(PathFinder):
    @classmethod
    def find_spec(cls, name, path=None, target=None):
        if name == "repulsive":
            return super().find_spec(name, [library])
        return None if name in absent else super().find_spec(name, path, target)

    @classmethod
    def find_distributions(cls, *arguments):
        """PyTorch imports some packages if their metadata is there."""
        found = super().find_distributions(*arguments)
        return (each for each in found if canonicalize_name(each.name) in installed)


sys.meta_path[sys.meta_path.index(PathFinder)] = Finder
runpy.run_path(script, run_name="__main__")
