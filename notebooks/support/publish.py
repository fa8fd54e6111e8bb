"""The book's Sphinx extension: it turns what the chapters computed into pages."""

import json
import sys
from pathlib import Path
from typing import Any

import nbformat
from nbformat import NotebookNode
from tabulate import tabulate

from support import claims, needs, pairs, rendering
from support.outputs import attach_captions, marked

GENERATED = Path("book", "generated")


def read_chapters(root: Path) -> dict[str, NotebookNode]:
    paths = {page: root / f"{page}.ipynb" for page in pairs.chapters(root)}
    stored = {page: nbformat.read(path, 4) for page, path in paths.items() if path.exists()}
    return {page: attach_captions(notebook) for page, notebook in stored.items()}


def all_marked(notebooks: dict[str, NotebookNode], kind: str) -> list[NotebookNode]:
    return [output for notebook in notebooks.values() for output in marked(notebook, kind)]


def write_key_figure(notebooks: dict[str, NotebookNode], path: Path) -> None:
    """Copy the figure of the front page and the README to a file."""
    for figure in all_marked(notebooks, "figure"):
        if figure.metadata.figure.name == "fig-idea":
            path.write_bytes(rendering.picture(figure))


def run_times(notebooks: dict[str, NotebookNode]) -> str:
    runs = {page: nb.metadata.run for page, nb in notebooks.items() if "run" in nb.metadata}
    rows = [[f"{{doc}}`/{page}`", run.seconds] for page, run in runs.items()]
    rows.append(["**Sum**", sum(run.seconds for run in runs.values())])
    machines = {json.dumps(run.machine, sort_keys=True): run.machine for run in runs.values()}
    tables = [tabulate(rows, ["Chapter", "Seconds on one core"], "pipe")]
    tables += [tabulate(m.items(), ["Machine and versions", ""], "pipe") for m in machines.values()]
    return "\n\n".join(tables)


def write_shared_parts(app: Any, config: Any) -> None:
    root = Path(app.srcdir)
    folder, notebooks = root / GENERATED, read_chapters(root)
    folder.mkdir(exist_ok=True)
    verdicts = [output.metadata.claim for output in all_marked(notebooks, "claim")]
    (folder / "claims.txt").write_text(claims.overview(verdicts), "utf-8")
    (folder / "run_times.txt").write_text(run_times(notebooks), "utf-8")
    write_key_figure(notebooks, folder / "key.png")


def render_chapter(app: Any, page: str, source: list[str]) -> None:
    """Write the notebook that readers download, and give Sphinx the one that it should show."""
    if not page.startswith("notebooks/"):
        return
    root, notebook = Path(app.srcdir), nbformat.reads(source[0], 4)
    note, download = needs.note(notebook), GENERATED / f"{Path(page).name}.ipynb"
    nbformat.write(rendering.with_note(notebook, f"*{note}*"), root / download)
    link = f"[Download this chapter](path:/{download.as_posix()})."
    shown = rendering.with_note(notebook, f"```{{div}} needs\n{link} {note}\n```")
    source[0] = nbformat.writes(rendering.for_sphinx(shown, root, GENERATED))


def name_factories(
    app: Any, kind: str, name: str, documented: Any, options: Any, signature: str, returned: str
) -> tuple[str, str]:
    """Show a dataclass's default as ``Optimistic()``, where Python shows ``<factory>``."""
    for field in getattr(documented, "__dataclass_fields__", {}).values():
        if signature and callable(field.default_factory):
            default = f"{field.name}={field.default_factory.__name__}()"
            signature = signature.replace(f"{field.name}=<factory>", default)
    return signature, returned


def drop_kernel_scripts(app: Any, page: str, template: str, context: Any, tree: Any) -> None:
    """Thebe is not used, and its scripts throw errors."""
    scripts = context.get("script_files", [])
    scripts[:] = [s for s in scripts if "thebe" not in f"{s.filename}{s.attributes}".lower()]


def setup(app: Any) -> dict[str, bool]:
    app.connect("config-inited", write_shared_parts)
    app.connect("source-read", render_chapter)
    app.connect("autodoc-process-signature", name_factories)
    app.connect("html-page-context", drop_kernel_scripts, priority=900)
    return {"parallel_read_safe": True}


if __name__ == "__main__":  # The README cannot read a notebook, so it gets a copy.
    write_key_figure(read_chapters(Path()), Path(sys.argv[1]))
