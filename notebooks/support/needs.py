"""What a chapter needs in order to run, worked out from its visible code."""

import re
import sys

from nbformat import NotebookNode

# What `pip install .` brings, and the modules that only a clone has.
LIBRARY = {"repulsive", "gymnasium", "matplotlib", "numpy", "scipy", "sklearn", "torch"}
CLONE = {"benchmarks", "support"}
HIDING_TAGS = {"hide-input", "remove-input"}


def is_folded(cell: NotebookNode) -> bool:
    return bool(HIDING_TAGS & set(cell.metadata.get("tags", ())))


def visible_imports(notebook: NotebookNode) -> set[str]:
    """The packages that a chapter's visible code imports."""
    code = [c.source for c in notebook.cells if c.cell_type == "code" and not is_folded(c)]
    prose = "\n".join(c.source for c in notebook.cells if c.cell_type == "markdown")
    code += re.findall(r"```python\n(.*?)```", prose, re.S)
    names = re.findall(r"^(?:import|from) (\w+)", "\n".join(code), re.M)
    return set(names) - sys.stdlib_module_names


def note(notebook: NotebookNode) -> str:
    """A few sentences of Markdown on how to run a chapter."""
    seconds = notebook.metadata.get("run", {}).get("seconds")
    time = f", and takes about {seconds} seconds" if seconds else ""
    text = f'The notebook needs `pip install -e ".[book]"` in a clone of the repository{time}.'
    imports = visible_imports(notebook)
    if imports and not imports & CLONE:
        command = " ".join(["pip install .", *sorted(imports - LIBRARY)])
        text += f" The visible code runs on its own after `{command}` there."
    return text
