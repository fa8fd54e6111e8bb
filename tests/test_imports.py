"""The library's imports run one way, and PyTorch's private names are optional."""

import ast
import graphlib
import json
import subprocess
import sys
from importlib.util import resolve_name
from pathlib import Path

import pytest

import repulsive

PACKAGE_DIRECTORY = Path(repulsive.__file__).parent


def list_imports(path, package):
    """Every imported dotted name, including those in functions and under ``TYPE_CHECKING``."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)


def test_library_has_no_import_cycle():
    imports = {}
    for path in PACKAGE_DIRECTORY.rglob("*.py"):
        *package, stem = path.relative_to(PACKAGE_DIRECTORY.parent).with_suffix("").parts
        name = ".".join(package if stem == "__init__" else [*package, stem])
        imports[name] = list(list_imports(path, ".".join(package)))
    graph = {
        module: {name if name in imports else name.rpartition(".")[0] for name in names}
        for module, names in imports.items()
    }
    assert "repulsive.ensemble" in graph["repulsive.training"]
    graphlib.TopologicalSorter(graph).prepare()  # Raises CycleError.


# PyTorch itself needs these names, so they are hidden only from the library's own modules.
SCRIPT = """
import builtins, json, sys, torch, warnings

warnings.filterwarnings("ignore", ".*Overriding environment")  # The library is imported repeatedly.

def import_unless_hidden(name, globals=None, locals=None, fromlist=(), level=0):
    if (globals or {}).get("__name__", "").startswith("repulsive"):
        if hidden_name in (name, *(f"{name}.{item}" for item in fromlist or ())):
            raise ImportError(hidden_name)
    return original_import(name, globals, locals, fromlist, level)

def run_fit():
    x = torch.arange(16.0).double().sin().view(8, 2)
    make = lambda: repulsive.mlp(2, 1, (4,), dropout=0.5).double()
    method = repulsive.Repulsive(lambda x: x[:, :1], repulsive.NearData(1), bandwidth=1)
    ensemble = repulsive.fit(make, x, x[:, 1], method, members=8, steps=4, batch_size=4)
    return {"path": ensemble.training_path.name, "outputs": ensemble(x[:1]).flatten().tolist()}

original_import, builtins.__import__, results = builtins.__import__, import_unless_hidden, {}
for hidden_name in ["", *sys.argv[1:]]:
    owner_name, _, attribute = hidden_name.rpartition(".")
    owner = eval(owner_name) if hidden_name and ".utils." not in hidden_name else None
    if owner:
        original = getattr(owner, attribute)
        delattr(owner, attribute)
    for name in [name for name in sys.modules if name.startswith("repulsive")]:
        del sys.modules[name]
    import repulsive
    try:
        results[hidden_name] = run_fit()
    except Exception as error:
        results[hidden_name] = repr(error)
    if owner:
        setattr(owner, attribute, original)
print(json.dumps(results))
"""
REQUIRED_NAME = "torch.utils._pytree"  # Only the import survives without it.
# For each name, whether steps are still replayed without it.
PRIVATE_NAMES = {
    "torch._C._create_function_from_graph": True,
    "torch._C.Graph": True,
    "torch.jit.optimized_execution": True,
    "torch._C._functorch._set_vmap_fallback_warning_enabled": True,
    "torch.utils._python_dispatch": False,
    "torch.utils._python_dispatch.TorchDispatchMode": False,
}


def test_import_and_fit_survive_loss_of_each_private_name(subtests):
    command = [sys.executable, "-W", "error", "-c", SCRIPT, *PRIVATE_NAMES, REQUIRED_NAME]
    results = json.loads(subprocess.check_output(command, timeout=120))
    assert results[""]["path"] == "replayed"
    assert "ImportError" in results[REQUIRED_NAME]
    for name, is_replayed in PRIVATE_NAMES.items():
        with subtests.test(name):
            assert isinstance(results[name], dict), results[name]
            assert results[name]["outputs"] == pytest.approx(results[""]["outputs"], abs=1e-9)
            assert is_replayed == (results[name]["path"] == "replayed")
