"""A chapter as Sphinx should read it. The notebook itself holds only plain Markdown."""

import base64
import copy
import json
import re
from pathlib import Path

from nbformat import NotebookNode
from nbformat.v4 import new_output

from support import claims
from support.outputs import WIDGET_VIEW, attach_captions


def with_note(notebook: NotebookNode, note: str) -> NotebookNode:
    """A copy with a paragraph under the title."""
    notebook = copy.deepcopy(notebook)
    title, _, rest = notebook.cells[0].source.partition("\n")
    notebook.cells[0].source = f"{title}\n\n{note}\n{rest}"
    return notebook


def for_sphinx(notebook: NotebookNode, root: Path, pictures: Path) -> NotebookNode:
    """A copy with MyST figures and targets. The figures' files go in ``root / pictures``."""
    notebook = attach_captions(copy.deepcopy(notebook))
    for cell in notebook.cells:
        if cell.cell_type == "markdown":
            cell.source = _with_sphinx_anchors(cell.source)
        elif cell.cell_type == "code":
            cell.outputs = [_rendered(o, root, pictures) for o in cell.outputs if _is_shown(o)]
            if re.search(r"^(assert |with checks\(\))", cell.source, re.M):
                cell.metadata["mystnb"] = {"code_prompt_show": "Show this page's tests"}
    return notebook


def picture(figure: NotebookNode) -> bytes:
    return base64.b64decode(figure.data["image/png"])


def _is_shown(output: NotebookNode) -> bool:
    """A widget needs a kernel, and a figure's own output carries its caption."""
    return WIDGET_VIEW not in output.get("data", {}) and "caption" not in output.get("metadata", {})


def _rendered(output: NotebookNode, root: Path, pictures: Path) -> NotebookNode:
    marks = output.get("metadata", {})
    if "figure" in marks:
        path = pictures / f"{marks.figure.name}.png"
        (root / path).write_bytes(picture(output))
        text = _figure_directive(f"/{path.as_posix()}", **marks.figure)
        return new_output("display_data", {"text/markdown": text})
    if "text/markdown" in output.get("data", {}):
        target = f"({claims.anchor(marks.claim)})=\n" if "claim" in marks else ""
        output.data["text/markdown"] = target + _with_sphinx_anchors(output.data["text/markdown"])
    return output


def _figure_directive(path: str, name: str, caption: str, alt: str) -> str:
    quoted = json.dumps(alt, ensure_ascii=False)
    return f"~~~{{figure}} {path}\n:name: {name}\n:alt: {quoted}\n\n{caption}\n~~~"


def _with_sphinx_anchors(text: str) -> str:
    """JupyterLab knows the heading "The loss" as ``#The-loss``, and Sphinx as ``#the-loss``."""
    return re.sub(r"(\]\((?:[\w./]+\.(?:ipynb|md))?#)([\w-]+)", lambda m: m[1] + m[2].lower(), text)
