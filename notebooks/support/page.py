"""Computed prose, tables, figures and verdicts, shown alike in JupyterLab and in the book."""

import base64
import inspect
import io
import re
import textwrap
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import matplotlib.pyplot as plt
import pandas as pd
from IPython import get_ipython
from IPython.display import Markdown, display
from matplotlib.figure import Figure

from support import style  # noqa: F401  Importing it sets the look of the figures.
from support.claims import EVIDENCE


def say(text: str, **metadata: Any) -> None:
    """Show Markdown, which may be indented like the code around it."""
    display(Markdown(typeset(inspect.cleandoc(text))), metadata=metadata)


def typeset(text: str) -> str:
    """Give negative numbers a real minus sign, and zero no sign, except in code and maths."""
    parts = re.split(r"(```.*?```|`[^`]*`|\$+[^$]*\$+)", text, flags=re.S)
    for i in range(0, len(parts), 2):
        signed = re.sub(r"(?<![\w)%-])-(?=\d)", "−", parts[i])
        parts[i] = re.sub(r"(?<![\w)%])−(?=0(\.0+)?(?!\.?\d))", "", signed)
    return "".join(parts)


def table(rows: Mapping[Any, Mapping[str, Any]] | pd.DataFrame, corner: str = "") -> None:
    """Show named rows of values. Floats get two decimals."""
    frame = rows if isinstance(rows, pd.DataFrame) else pd.DataFrame.from_dict(rows, "index")
    cells = frame.map(lambda v: f"{v:.2f}" if isinstance(v, float) else v)
    cells = cells.where(frame.notna(), "–")
    say(cells.rename_axis(corner).to_markdown(disable_numparse=True))


def figure(drawing: Figure, name: str, caption: str, alt: str) -> None:
    """Show a figure and its caption. The book's pages can link to it as ``#fig-NAME``."""
    caption, alt = _one_line(caption), _one_line(alt)
    picture = base64.b64encode(encoded(drawing, "png", dpi=170)).decode()
    about = {"figure": {"name": f"fig-{name}", "caption": caption, "alt": alt}}
    about["image/png"] = {"width": 720, "alt": alt}
    display({"image/png": picture, "text/plain": alt}, raw=True, metadata=about)
    say(f"*{caption}*", caption=True)


def caption(name: str, text: str, alt: str) -> None:
    """Caption the last picture that ``plt.show()`` showed, which makes it a figure."""
    about = {"name": f"fig-{name}", "caption": _one_line(text), "alt": _one_line(alt)}
    say(f"*{about['caption']}*", caption=True, last_picture=about)


def encoded(drawing: Figure, kind: str, **options: Any) -> bytes:
    """The figure as an image file's content. It is closed."""
    stream = io.BytesIO()
    drawing.savefig(stream, format=kind, **options)
    plt.close(drawing)
    return stream.getvalue()


def source(*functions: Callable[..., Any]) -> None:
    """Show code that a chapter shares with a stored study."""
    code = "\n".join(textwrap.dedent(inspect.getsource(function)) for function in functions)
    say(f"```python\n{code}```")


def verdict(
    label: str,
    claim: str,
    *,
    paper: str,
    ours: str,
    criterion: str,
    full: Any,
    part: Any,
    holds: str = "",
    hinges: str = "",
) -> str:
    """Show a claim's verdict, which the front page collects and links to.

    ``full`` is whether the whole criterion holds, and ``part`` whether its stated part does.
    ``holds`` says how often it holds on other seeds, and ``hinges`` which choice would change it.
    """
    word = "replicated" if full else "partly" if part else "not replicated"
    fields = {"claim": claim, "paper": paper, "ours": ours, "criterion": criterion}
    fields |= {"holds": holds, "hinges": hinges}
    fields = {name: _one_line(text) for name, text in fields.items()}
    lines = [f"> - **{title}:** {fields[name]}" for name, title in EVIDENCE.items() if fields[name]]
    say(
        "\n".join([f"> **{label}, {word}.** {fields['claim']}", ">", *lines]),
        claim=fields | {"label": label, "verdict": word},
    )
    return word


@contextmanager
def checks() -> Iterator[None]:
    """Assertions of what a page says. They fail a build or a test, but only tell a reader."""
    try:
        yield
    except AssertionError:
        if not _has_reader():
            raise
        say("*These results differ from those in the text, as they may if you changed the code.*")


def stored(rows: pd.DataFrame, command: str) -> None:
    """Say that a study's results are stored, and where they come from."""
    machine = rows.attrs["machine"]
    seconds = rows.attrs["settings"].get("processor_seconds")
    cost = f" in {max(seconds / 60, 1):.0f} processor minutes" if seconds else ""
    say(f"""
        *Stored results, not computed in this build: `python -m benchmarks.{command}` made
        them{cost} ({machine["processor"]}, {machine["cores"]} cores, torch {machine["torch"]}).*
    """)


def listed(names: Any) -> str:
    """Names as a phrase."""
    *first, last = list(names) or ["none"]
    return f"{', '.join(first)} and {last}" if first else last


def _one_line(text: str) -> str:
    return typeset(" ".join(text.split()))


def _has_reader() -> bool:
    """Whether somebody could answer ``input()``. Under nbclient and nbval, nobody can."""
    kernel = getattr(get_ipython(), "kernel", None)
    return bool(kernel and kernel.get_parent()["content"].get("allow_stdin"))
