"""The progress bar of long calls."""

import io
import os
import sys
from typing import Any

from tqdm import tqdm


def create_progress_bar(name: str, total: int, unit: str, is_shown: bool) -> Any:
    """A bar that appears after three seconds. ``TQDM_DISABLE=1`` also hides it."""
    is_hidden = not is_shown or "TQDM_DISABLE" in os.environ
    bar = NotebookBar if _is_in_notebook() else tqdm
    return bar(total=total, desc=name, unit=unit, delay=3, leave=False, disable=is_hidden)


class NotebookBar(tqdm):
    """A line of text that erases itself. A widget would be saved, and reopen as an error."""

    output: Any = None

    def __init__(self, **options: Any) -> None:
        super().__init__(file=io.StringIO(), ascii=False, ncols=80, **options)

    def display(self, msg: str | None = None, pos: int | None = None) -> None:
        from IPython.display import display

        content = {} if msg == "" else {"text/plain": str(self)}  # tqdm closes with "".
        if self.output:
            self.output.update(content, raw=True)
        elif content:
            self.output = display(content, raw=True, display_id=True)


def _is_in_notebook() -> bool:
    ipython = sys.modules.get("IPython")
    return hasattr(ipython and ipython.get_ipython(), "kernel")
