import io
import re

import numpy as np
import pyarrow as pa
import pytest
from rich.console import Console

from rollbeam.report.evaluation import render_evaluation
from rollbeam.report.pages.evaluation import evaluation_page
from tests.evaluation.cases import evaluate, logged
from tests.evaluation.scenarios import ignored_sessions, unlogged_action, with_columns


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


def two_policies(episodes, edge):
    """Action 1 pays 1 and action 0 nothing. Policy a takes it `edge` more often than b, the logger."""
    actions = np.arange(episodes) % 2
    batch = logged([1] * episodes, actions, 0.5 + edge * (2 * actions - 1))
    return evaluate(batch, {"a": "column:target", "b": "column:action_logp"})


@pytest.mark.parametrize(
    ("episodes", "edge", "sentences"),
    [
        (1000, 0.1, ["a is better than b", "a is better than the logging policy"]),
        (1000, -0.1, ["b is better than a", "a is worse than the logging policy"]),
        (60, 0.1, ["tell whether a differs from b. About 3.5 times as much data, or 210 episodes"]),
        (1000, 0.0, ["does not show that a differs from b. It is estimated at 0"]),
    ],
)
def test_only_a_usable_difference_is_called_better_or_worse(episodes, edge, sentences):
    result = two_policies(episodes, edge)
    text, page = printed(result), evaluation_page(result)
    assert all(sentence in text for sentence in sentences)
    for output in (text, page):
        assert bool(re.search("better|worse", output)) == (len(sentences) == 2)


def test_a_flawed_log_is_not_said_to_need_more_data():
    text = printed(ignored_sessions(np.random.default_rng(0)).result())
    assert "More episodes alone would not decide it." in text
    assert not re.search("better|worse", text)


def test_clusters_periods_and_the_rarest_outcome_are_shown():
    result = with_columns(unlogged_action, np.random.default_rng(0)).result()
    rare = f"as rare as 1 in {round(result['policies'][0]['ess'] / 3, -1):.0f} episodes"
    for output in (printed(result), " ".join(evaluation_page(result).split())):
        assert "Resampled by" in output and "2024-01-01 to 2024-01-07" in output and rare in output
