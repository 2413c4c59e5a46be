import re

import matplotlib
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rollbeam.report.pages.evaluation import Span, evaluation_page
from rollbeam.report.pages.rendering import amount, interval
from tests.report.reading import HOSTILE, Page, chart_words, rows, svg, words
from tests.report.results import always, result_for, taking

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "error::RuntimeWarning")
SVG = "{http://www.w3.org/2000/svg}"
MODEL = {"q_column": "model", "v_column": "model"}


def page_for(policies, **options):
    return Page(evaluation_page(result_for(policies, **options)))


def verdicts(page):
    return [words(each) for each in page.root.iterfind(".//div[@class='verdict']")]


def ticks(image):
    """By value, where each tick of the x axis lies."""
    texts = svg(image).find(f".//{SVG}g[@id='matplotlib.axis_1']").iter(f"{SVG}text")
    numbers = (text for text in texts if re.fullmatch(r"[\d.]+", text.text))
    return {float(text.text): float(text.get("x")) for text in numbers}


def dots(image):
    """The values at which round markers are drawn, read off the chart's own axis."""
    drawn, (values, places) = svg(image), zip(*ticks(image).items(), strict=True)
    round_ones = {f"#{path.get('id')}" for path in drawn.iter(f"{SVG}path") if "C" in path.get("d")}
    uses = (use for use in drawn.iter(f"{SVG}use") if round_ones & set(use.attrib.values()))
    return np.polyval(np.polyfit(places, values, 1), [float(use.get("x")) for use in uses]).tolist()


def test_it_leads_with_the_ranking_and_draws_the_true_values():
    policies = {"wild": always(40.0), "low": taking(0.3), "high": taking(0.8), "twin": taking(0.8)}
    page = page_for(policies, estimators="wis")
    first, second, third, last = verdicts(page)
    assert words(page.root.find(".//h2")) == "Verdicts"
    assert (
        first.startswith("1. high usable 18.00 (")
        and "does not show that this policy differs from the next" in first
    )
    assert second.startswith("2. twin usable 18.00 (") and "Lead over the next: +5.00 (" in second
    assert third.startswith("3. low usable 13.0 (") and "Gain over the logs: -2.00 (" in third
    assert last.startswith("wild unusable no answer The data cannot answer.")
    assert dots(page.section("Verdicts").find(".//img")) == pytest.approx([18, 18, 13], abs=0.01)
    # Weights of 0.4 and 1.6 give 400 / 1.36.
    assert ["Effective sample size", "294"] in rows(page.root.find(".//section"))
    weights, by_step = page.root.find(".//section").iterfind(".//figure/img")
    assert "An episode's last weight" in chart_words(weights) and dots(by_step) == pytest.approx(
        [0], abs=0.01
    )


def test_rounding_error_is_no_lead():
    result = result_for({"a": taking(0.5), "b": taking(0.5)}, estimators="wis")
    result["ranking"][0]["lead"] |= {"value": 4e-15, "low": 2e-15, "high": 7e-15}
    first = verdicts(Page(evaluation_page(result)))[0]
    assert "Lead over the next: 0 (0 to 0)" in first and "better" not in first


def test_an_unusable_number_is_neither_printed_nor_drawn():
    result = result_for({"heavy": always(np.log(0.5 * 517))})
    assert result["policies"][0]["estimates"]["is"]["value"] == pytest.approx(7755)
    page = Page(evaluation_page(result))
    assert not re.search("7,?755|7.7.e", page.text) and page.section("Verdicts").find(".//img") is None
    assert [row[1:] for row in rows(page.root.find(".//section//table"))] == [["unusable", "no answer"]] * 4


def test_an_absurd_estimate_does_not_squash_the_others():
    page = page_for({"p": taking(0.8)}, estimators="is,wis,dm", columns={"model": 2345.0}, **MODEL)
    drawn = page.root.find(".//section//img")
    assert dots(drawn) == pytest.approx([18, 18], abs=0.01) and max(ticks(drawn)) < 25
    assert rows(page.root.find(".//section//table"))[2][:2] == ["DM", "rough"]
    assert (
        re.search("2,?3[45]", page.text) and "The DM interval leaves out the model's own error." in page.text
    )
    impossible = page_for({"p": taking(0.8)}, estimators="is,dm", columns={"model": 1e30}, **MODEL)
    assert rows(impossible.root.find(".//section//table"))[1][:2] == ["DM", "unusable"]
    assert "e+30" not in impossible.text


@settings(max_examples=40)
@given(st.lists(st.floats(allow_nan=False, allow_infinity=False), min_size=1), st.floats(-1e80, 1e80))
def test_the_axis_is_finite_and_holds_the_logged_return(values, logged):
    *estimates, centre = ({"value": value, "low": None, "high": None} for value in (*values, logged))
    span = Span.of(estimates, centre, 0.0)
    assert -1e7 < span.low < span.place(logged) < span.high < 1e7


def test_weights_outside_float64_or_all_zero():
    page = page_for({"huge": always(500.0), "tiny": always(-500.0), "never": always(-np.inf)}, length=2)
    assert all("unusable no answer" in verdict for verdict in verdicts(page))
    # exp(1000) is 1.97e434, and each of the two steps doubles it.
    huge, tiny, never = map(words, page.root.iter("section"))
    assert "7.88e+434" in huge and "The last bar holds all larger weights." in huge
    assert "2.03e-434" in tiny and "The first bar holds all smaller weights." in tiny
    assert "400 episodes with weight 0" in never and "it never takes 800 of them" in never
    assert not re.search(r"\b(None|nan|inf)\b", page.text)


def test_too_few_episodes_for_an_interval():
    page = page_for({"p": taking(0.5)}, count=1, estimators="dm", columns={"model": 12.0}, **MODEL)
    assert verdicts(page)[0].startswith("1. p rough about 12 (no interval)")


def test_no_estimators():
    page = page_for({"even": taking(0.5)}, estimators="none", columns={"weights_seq_no": 7})
    assert rows(page.section("Likelihood")) == [["even", "0.6931", "400"]] and not verdicts(page)
    assert rows(page.section("Logged episodes"))[1] == ["7", "400", "15 (10 to 20)", "1 (1 to 1)"]


def test_a_fitted_logging_policy_is_labelled_beside_every_name():
    result = result_for({"p": taking(0.6)}, estimators="wis")
    assert "fitted" not in Page(evaluation_page(result)).text
    page = Page(evaluation_page(result | {"fitted_behaviour": {"kind": "tabular", "nll": None}}))
    assert all("fitted logging policy" in words(title) for title in page.root.iter("h3"))
    assert "Fitted (tabular)" in page.text


def test_thirty_policies_with_names_that_stay_text():
    names = [*HOSTILE, "LABEL0", *map(str, range(20)), "nul\0\udcff"]
    columns = dict.fromkeys(MODEL, ["model"] * 30)
    page = page_for(
        dict.fromkeys(names, taking(0.5)), count=20, estimators="dm", columns={"model": 3.0}, **columns
    )
    shown = [*names[:-1], r"nul\x00\udcff"]
    assert [words(name) for name in page.section("Verdicts").iter("bdi")] == shown
    labels = chart_words(page.section("Verdicts").find(".//img"))[-30:]
    for rank, (label, name) in enumerate(zip(labels, shown, strict=True), 1):
        assert label == f"{rank}. {name}" or (len(name) > 54 and "…" in label and len(label) < 70)


def test_the_users_matplotlib_settings_change_nothing():
    result = result_for({"p": taking(0.6)}, estimators="wis")
    with matplotlib.rc_context({"text.usetex": True, "axes.facecolor": "black"}):
        styled = evaluation_page(result)
        assert matplotlib.rcParams["text.usetex"]
    assert styled == evaluation_page(result)


def test_numbers_keep_the_digits_that_their_interval_needs():
    entry = {"value": 1000.0123, "low": 1000.0012, "high": 1000.0234}
    assert (amount(entry), interval(entry)) == ("1,000.012", "1,000.001 to 1,000.023")
    assert amount({"value": None, "sign": -1, "log_abs": 1000.0}) == "-1.97e+434"
