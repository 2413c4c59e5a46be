import collections
import sys
from html.parser import HTMLParser
from types import SimpleNamespace

import nbformat
import numpy as np
import pytest
from IPython.core.formatters import DisplayFormatter
from nbclient import NotebookClient

from rollbeam.report.notebook import register
from tests.report.reading import HOSTILE, Page
from tests.report.results import result_for, taking
from tests.support.cli import PROJECT
from tests.support.datasets import episodes, write


def framed(html):
    """The sandbox and the page of the one element that an output may be."""
    tags, parser = [], HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append((tag, dict(attributes)))
    parser.feed(html)
    ((tag, attributes),) = tags
    assert tag == "iframe"
    return attributes["sandbox"], Page(attributes["srcdoc"])


def html_of(value, formatter=None):
    formatter = formatter or DisplayFormatter()
    register(SimpleNamespace(display_formatter=formatter))
    return formatter.format(value)[0].get("text/html")


def test_in_a_kernel(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(PROJECT))
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    write(tmp_path / "data", [episodes([3] * 40, HOSTILE[4], extras={"action_logp": np.full(120, -0.7)})])
    cells = [
        "import rollbeam as rb; rb.open_dataset('data')[7]",
        "result = rb.evaluate('data', 'column:action_logp'); assert type(result) is dict; result",
        "rb.inspect('data')",
    ]
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)))
    NotebookClient(notebook, timeout=120, kernel_name="python3").execute(cwd=tmp_path)
    episode, result, other = (cell.outputs[-1].data for cell in notebook.cells)
    sandbox, page = framed(episode["text/html"])
    assert sandbox == "allow-scripts" and page.curves()["obs[0]"]["values"] == ["7"] * 3
    assert f"{HOSTILE[4]}7 (return 3, 3 steps, terminated)" in page.text
    sandbox, page = framed(result["text/html"])
    assert sandbox == "" and "From 40 episodes and 120 steps" in page.text
    assert list(other) == ["text/plain"]


def test_a_batch_lists_its_episodes_and_plays_three():
    _, page = framed(html_of(episodes([2, 6, 4, 3, 5])))
    assert [(row[0], row[4]) for row in page.listed] == [
        ("e1", "best"),
        ("e4", ""),
        ("e2", "median"),
        ("e3", ""),
        ("e0", "worst"),
    ]


def test_other_dicts_are_shown_as_before():
    class Own(dict):
        def _repr_html_(self):
            return "own"

    assert html_of(Own()) == "own" and html_of({"gamma": 1}) is html_of(collections.Counter("a")) is None
    formatter = DisplayFormatter()
    formatter.formatters["text/html"].for_type(dict, lambda _: "earlier")
    assert html_of({}, formatter) == "earlier"


@pytest.mark.parametrize("module", ["jinja2", "matplotlib", "PIL"])
def test_without_the_extra_both_stay_text(monkeypatch, capsys, module):
    result = result_for({"a": taking(0.5)}, count=20)
    monkeypatch.setitem(sys.modules, module, None)
    assert html_of(result) is html_of(episodes([2])) is None and capsys.readouterr() == ("", "")


def test_an_empty_batch_stays_text(capsys):
    assert html_of(episodes([2]).slice(0, 0)) is None and capsys.readouterr() == ("", "")
