import io

import numpy as np
import pyarrow as pa
import pytest
from rich.console import Console

from rollbeam.report.evaluation import render_evaluation
from tests.evaluation.cases import evaluate, logged


def printed(result):
    console = Console(file=io.StringIO(), width=120)
    console.print(render_evaluation(result))
    return " ".join(console.file.getvalue().split())


def test_numbers_are_shown_and_names_stay_text():
    text = printed(evaluate(logged([2] * 1200, 1.25, 0.5), {"[red]x[/] :smile:\x1b[2J": "column:target"}))
    assert r"Policy [red]x[/] :smile:\x1b[2J" in text
    assert "Episodes: 1,200 Steps: 2,400" in text
    assert "Logged mean return: 2.5 (95% interval 2.5 to 2.5)" in text
    assert "WPDIS 2.5 2.5 to 2.5" in text
    assert "Warning" not in text


def test_reasons_and_warnings_are_shown_in_full():
    episodes = logged([1] * 3, -1, 0.0, 1.0, huge=pa.array([1000.0] * 3))
    result = evaluate(episodes, ["column:target", "column:huge"])
    text = printed(result)
    assert "WIS none Undefined: every episode has weight 0 from step 0 on. unusable" in text
    assert "PDIS -1.97e+434 The value is outside float64's range. unusable" in text
    assert text.count("The data cannot answer.") == 2
    warnings = result["warnings"] + [w for policy in result["policies"] for w in policy["warnings"]]
    assert len(warnings) == 5
    assert all(warning in text for warning in warnings)


def test_too_few_episodes_for_an_interval_is_said_once():
    text = printed(evaluate(logged([2] * 9, 1, 0.5)))
    assert text.count("too few episodes for an interval") == 1
    assert "An interval needs" not in text
    assert "WPDIS 2 none unusable" in text


@pytest.mark.parametrize(
    ("episodes", "edge", "sentence"),
    [(1000, 0.1, "a is better than b"), (60, 0.1, "a looks better"), (1000, 0.0, "does not show that a")],
)
def test_the_ranking_says_whether_the_lead_is_clear(episodes, edge, sentence):
    rewards = np.arange(episodes) % 2
    batch = logged([1] * episodes, rewards, 0.5 + edge * (2 * rewards - 1))
    assert sentence in printed(evaluate(batch, {"a": "column:target", "b": "column:action_logp"}))
