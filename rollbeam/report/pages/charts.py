"""What all charts share. Each is an SVG image with its words kept as text, which the browser sets."""

import contextlib
import io
import math
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator

from rollbeam.episodes.nests import Array
from rollbeam.report.pages.rendering import data_uri

BLUE, AMBER, GREY, INK = "#2563a8", "#b06a00", "#687280", "#1c2430"
_FEWEST_BINS, _MOST_BINS = 12, 50
_STYLE: dict[Any, Any] = {
    "svg.fonttype": "none",
    "svg.hashsalt": "rollbeam",  # The same result gives the same file.
    "text.parse_math": False,
    "font.size": 9,
    "font.sans-serif": ["Helvetica", "Arial", "Liberation Sans", "DejaVu Sans"],
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": GREY,
    "axes.axisbelow": True,
    "grid.color": "#e6e9ee",
    "xtick.color": GREY,
    "ytick.color": GREY,
    **dict.fromkeys(("text.color", "axes.labelcolor", "xtick.labelcolor", "ytick.labelcolor"), INK),
}
# Matplotlib's settings are global, and a runner may draw two pages in two threads.
_DRAWING = threading.RLock()


@contextlib.contextmanager
def chart(height: float = 2.0, width: float = 4.0, left: float = 0.66) -> Iterator[Axes]:
    """Axes in our style, whatever the user's matplotlibrc says. Sizes are inches."""
    with _DRAWING, matplotlib.style.context(["default", _STYLE]):
        # Fixed margins: a layout engine would draw everything twice.
        box = left / width, 0.48 / height, 1 - (left + 0.25) / width, 1 - 0.58 / height
        axes = Figure(figsize=(width, height)).add_axes(box)
        axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
        axes.yaxis.set_major_locator(MaxNLocator(3, steps=[1, 2, 5, 10], integer=True))
        axes.yaxis.set_major_formatter(EngFormatter(sep=""))  # Counts of any size fit the margin.
        yield axes


def svg_text(axes: Axes) -> str:
    drawn = io.StringIO()
    figure = axes.get_figure(root=True)
    assert figure is not None
    figure.savefig(drawn, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    text = drawn.getvalue()
    return text[text.index("<svg") :]  # Without the doctype, which names an address.


def svg_uri(text: str) -> str:
    return data_uri("image/svg+xml", text.encode())


@dataclass(frozen=True)
class Scale:
    """Brings numbers to a size that Matplotlib can subtract and that ticks can show."""

    exponent: int

    @classmethod
    def of(cls, *values: float) -> "Scale":
        largest = max(map(abs, values))
        return cls(0 if not largest or 1e-3 <= largest < 1e6 else max(-300, math.floor(math.log10(largest))))

    def __call__(self, values: Any) -> Any:
        return values / 10.0**self.exponent

    def label(self, text: str) -> str:
        return f"{text}, in units of 1e{self.exponent}" if self.exponent else text


def histogram(values: Array, label: str, unit: str) -> str:
    """Draw a histogram. `values` are finite, and there is at least one."""
    scale = Scale.of(float(values.min()), float(values.max()))
    values = scale(values.astype(np.float64))
    low, high = values.min(), values.max()
    bins = min(max(math.isqrt(len(values)), _FEWEST_BINS), _MOST_BINS)
    integers = not scale.exponent and bool((values == values.round()).all())
    if integers:  # Bins of a whole width, or some would hold more values than their neighbours.
        width = math.ceil((high - low + 1) / bins)
        edges = np.arange(low - 0.5, high + width, width)
    else:
        spread = 0.0 if high - low > 1e-9 * max(abs(low), abs(high)) else abs(high) / 10 or 0.5
        edges = np.linspace(low - spread, high + spread, bins + 1)
    with chart() as axes:
        if integers:
            axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10], integer=True, min_n_ticks=1))
            axes.set_xlim(min(edges[0], low - 1.5), max(edges[-1], high + 1.5))
        draw_counts(axes, np.histogram(values, edges)[0], edges, unit)
        axes.set_xlabel(scale.label(label))
        return svg_uri(svg_text(axes))


def draw_counts(axes: Axes, counts: Array, edges: Array, unit: str) -> None:
    # The outline keeps a bin of one visible beside a bin of thousands.
    axes.stairs(np.where(counts > 0, counts, np.nan), edges, fill=True, fc=BLUE, ec=BLUE, lw=0.8, zorder=3)
    axes.set_ylim(0, max(1, counts.max()) * 1.05)
    axes.set_ylabel(unit)
    axes.grid(axis="y")
