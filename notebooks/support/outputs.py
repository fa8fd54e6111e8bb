"""Reading the outputs that a notebook stores."""

from collections.abc import Iterator

from nbformat import NotebookNode

WIDGET_VIEW = "application/vnd.jupyter.widget-view+json"


def outputs(notebook: NotebookNode) -> Iterator[NotebookNode]:
    for cell in notebook.cells:
        yield from cell.get("outputs", ())


def marked(notebook: NotebookNode, kind: str) -> Iterator[NotebookNode]:
    """The outputs that ``support.page`` marked as a ``"figure"`` or a ``"claim"``."""
    return (output for output in outputs(notebook) if kind in output.get("metadata", {}))


def attach_captions(notebook: NotebookNode) -> NotebookNode:
    """Mark as a figure each picture that was captioned after it was shown."""
    picture = None
    for output in outputs(notebook):
        if "image/png" in output.get("data", {}):
            picture = output
        elif about := output.get("metadata", {}).pop("last_picture", None):
            if not picture or "figure" in picture.metadata:
                raise ValueError(f"the caption of {about.name} has no picture of its own")
            picture.metadata["figure"] = about
    return notebook


def is_complaint(output: NotebookNode) -> bool:
    """Whether this is an error or a warning."""
    return output.output_type == "error" or output.get("name") == "stderr"


def ran_cleanly(notebook: NotebookNode) -> bool:
    """Whether every cell ran, with no error and no warning."""
    code = [cell for cell in notebook.cells if cell.cell_type == "code" and cell.source.strip()]
    return all(cell.execution_count for cell in code) and not any(
        map(is_complaint, outputs(notebook))
    )
