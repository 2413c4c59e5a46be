"""Showing episodes and evaluations in a notebook.

IPython is told how to show them, so the objects need not know: a result stays a plain dict.
"""

import html
import importlib.util
from typing import Any

from rollbeam.episodes.batch import Episodes
from rollbeam.report.listing import PLAYED_COLUMNS
from rollbeam.report.pages import PAGE_MODULES

_RESULT_KEYS = {"gamma", "truncation", "episodes", "behaviour", "policies", "ranking", "logged", "warnings"}


def register(shell: Any) -> None:
    """Have an IPython shell show both as HTML. Without the `report` extra they stay text."""
    formatter = shell.display_formatter.formatters["text/html"]

    def show_dict(value: dict[Any, Any]) -> Any:
        if (page := evaluation_html(value)) is not None:
            return page
        # A formatter for dict hides any earlier one, and the method of every subclass.
        show = earlier or getattr(type(value), formatter.print_method, None)
        return show(value) if show else None

    earlier = formatter.for_type(dict, show_dict)
    formatter.for_type(Episodes, episodes_html)


def episodes_html(batch: Episodes) -> str | None:
    if not len(batch) or not set(batch.columns) >= set(PLAYED_COLUMNS) - {"task"} or not _can_draw():
        return None
    from rollbeam.report.pages.episodes import episodes_page

    return _frame(episodes_page(batch), "Episodes", 480 if len(batch) == 1 else 720, "allow-scripts")


def evaluation_html(value: dict[Any, Any]) -> str | None:
    """None for a dict that is not an evaluation's result."""
    if (
        type(value) is not dict
        or not value.keys() >= _RESULT_KEYS
        or not value["policies"]
        or not _can_draw()
    ):
        return None
    from rollbeam.report.pages.evaluation import evaluation_page

    return _frame(evaluation_page(value), "Off-policy evaluation", 620, "")


def _can_draw() -> bool:
    return all(importlib.util.find_spec(module) for module in PAGE_MODULES)


def _frame(page: str, title: str, height: int, sandbox: str) -> str:
    """A frame keeps the page's styles and script apart from the notebook's."""
    style = f"width: 100%; height: {height}px; border: 0; resize: vertical"
    return (
        f'<iframe title="{title}" sandbox="{sandbox}" style="{style}" srcdoc="{html.escape(page)}"></iframe>'
    )
