"""Sliders over pictures drawn in advance: a widget in JupyterLab, and plain HTML everywhere."""

import base64
import json
import os
from collections.abc import Callable, Mapping, Sequence
from html import escape
from itertools import product
from typing import Any

import ipywidgets
import numpy as np
from IPython.display import display
from matplotlib.figure import Figure

from support.outputs import WIDGET_VIEW
from support.page import encoded

_FOLLOW_SLIDERS = """
let frame = 0;
for (const slider of this.querySelectorAll('input')) {
  const labels = JSON.parse(slider.dataset.labels);
  slider.nextElementSibling.textContent = slider.ariaValueText = labels[slider.value];
  frame = frame * labels.length + Number(slider.value);
}
this.querySelector('img').src = JSON.parse(this.dataset.frames)[frame];"""

# A viewer that runs no scripts shows the first picture under disabled sliders.
_ENABLE_SLIDERS = "this.parentNode.querySelectorAll('input').forEach(s => s.disabled = false)"

# A widget dies with its kernel, and leaves an error message. JupyterLab then shows the HTML.
_WIDGET_OR_HTML = """<style>
.jp-OutputArea-child:has(.twinned):has(+ * .explorer-widget),
.jp-OutputArea-child:has(.twinned) + :not(:has(.explorer-widget)) { display: none }
</style><span class="twinned"></span>"""


class Explorer(ipywidgets.VBox):
    """One picture for each combination of the sliders' values.

    Args:
        draw: Takes one value of each slider, and returns a figure.
        sliders: Each slider's name and values.
        alt: What the pictures show, for screen readers.
        start: The value that each slider starts at. By default, its first.
    """

    def __init__(
        self,
        draw: Callable[..., Figure],
        sliders: Mapping[str, Sequence[Any]],
        alt: str,
        start: Sequence[Any] | None = None,
    ) -> None:
        self.alt = alt
        self.frames = [
            encoded(draw(*values), "webp", dpi=112, pil_kwargs={"quality": 75})
            for values in product(*sliders.values())
        ]
        self.sliders = [
            ipywidgets.SelectionSlider(
                options=[(f"{value:g}", value) for value in values],
                value=start[i] if start else values[0],
                description=name,
                style={"description_width": "8em"},
                layout={"width": "28em", "max_width": "100%"},
            )
            for i, (name, values) in enumerate(sliders.items())
        ]
        self.picture = ipywidgets.Image(format="webp", layout={"max_width": "720px"})
        for slider in self.sliders:
            slider.observe(self._update, "index")
        self._update()
        super().__init__([*self.sliders, self.picture])
        self.add_class("explorer-widget")

    def html(self) -> str:
        """The same sliders and pictures, needing no kernel and no other file."""
        frames = json.dumps([_address(frame) for frame in self.frames])
        return (
            f'<div class="explorer" data-frames="{escape(frames)}" oninput="{_FOLLOW_SLIDERS}">'
            + "".join(map(_slider_html, self.sliders))
            + f'<img src="{_address(self.picture.value)}" alt="{escape(self.alt)}" '
            f'onload="{_ENABLE_SLIDERS}"></div>'
        )

    def _update(self, _: Any = None) -> None:
        positions, sizes = zip(*((s.index, len(s.options)) for s in self.sliders), strict=True)
        self.picture.value = self.frames[np.ravel_multi_index(positions, sizes)]

    def _ipython_display_(self) -> None:
        if "JPY_SESSION_NAME" in os.environ:  # Jupyter's server started this kernel.
            display({"text/html": self.html() + _WIDGET_OR_HTML, "text/plain": self.alt}, raw=True)
            display(
                {WIDGET_VIEW: self._repr_mimebundle_()[WIDGET_VIEW], "text/plain": ""}, raw=True
            )
        else:
            display({"text/html": self.html(), "text/plain": self.alt}, raw=True)


def _slider_html(slider: ipywidgets.SelectionSlider) -> str:
    labels = [label for label, _ in slider.options]
    return (
        f'<div><label><span>{escape(slider.description)}</span> <input type="range" disabled '
        f'autocomplete="off" max="{len(labels) - 1}" value="{slider.index}" '
        f'data-labels="{escape(json.dumps(labels))}"> '
        f"<span>{labels[slider.index]}</span></label></div>"
    )


def _address(frame: bytes) -> str:
    return f"data:image/webp;base64,{base64.b64encode(frame).decode()}"
