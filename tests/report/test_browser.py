"""The player in headless Chromium, checked against the values that were recorded."""

import io
import os
import shutil

import gymnasium as gym
import numpy as np
import pytest
from PIL import Image

import rollbeam as rb
from rollbeam.report.notebook import episodes_html, evaluation_html
from tests.report.reading import HOSTILE
from tests.report.results import result_for, taking
from tests.support.cli import stored_rows
from tests.support.datasets import episodes, write

pytestmark = pytest.mark.browser
OFFLINE = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
]


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    path = shutil.which(os.environ.get("CHROMIUM", "chromium"))
    assert path, "These tests need Chromium. Put it on PATH as chromium, or name it in CHROMIUM."
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=OFFLINE)


@pytest.fixture
def tab(browser):
    """A test fails if its page raises, is refused anything, opens a dialog or asks for another file."""
    page, faults, requests = browser.new_page(offline=True), [], []
    page.set_default_timeout(20_000)
    for event in ("pageerror", "console", "dialog"):
        page.on(event, lambda fault: faults.append(str(fault)))
    page.on("request", lambda request: requests.append(request.url))
    yield page
    page.close()
    assert not faults and len([url for url in requests if not url.startswith("data:")]) == 1


@pytest.fixture
def visit(tab, tmp_path):
    def open_report(*batches, **options):
        if batches:
            write(tmp_path / "data", batches)
        rb.inspect(tmp_path / "data", report=tmp_path / "r.html", **options)
        tab.goto((tmp_path / "r.html").as_uri())
        return tab

    return open_report


def column(page, number):
    return page.locator(f"#episodes td:nth-child({number})").all_text_contents()


def readings(page):
    names, values = (page.locator(f".label {part}").all_text_contents() for part in ("bdi", "b"))
    return dict(zip(names, values, strict=True))


def scrub(page, stop):
    page.locator("#scrubber").fill(str(stop))


def colour_on_screen(page):
    shot = Image.open(io.BytesIO(page.locator(".pictures img").screenshot())).convert("RGB")
    return shot.getpixel((shot.width // 2, shot.height // 2))


def coloured(lengths, side=8):
    """Episode `i`'s frame at step `t` has the colour `(i, t // 256, t % 256)`."""
    number, t = episodes(lengths).obs.T.astype(int)
    colours = np.stack([number, t // 256, t % 256], axis=1).astype(np.uint8)
    return episodes(lengths, obs=np.tile(colours[:, None, None], (1, side, side, 1)), new_obs=None)


def test_scrubbing_cartpole_shows_the_recorded_values(visit, tmp_path):
    rb.record(gym.make("CartPole-v1"), tmp_path / "data", episodes=25, seed=0)
    recorded = stored_rows(tmp_path / "data").to_pandas().sort_values("t")
    returns = recorded.groupby("eps_id")["rewards"].sum()
    page = visit()
    assert dict(zip(column(page, 1), map(float, column(page, 2)), strict=True)) == returns.to_dict()
    for role, expected in (("worst", returns.min()), ("median", returns.median()), ("best", returns.max())):
        page.get_by_role("button", name=role, exact=True).click()
        steps = recorded[recorded["eps_id"] == page.locator(".chosen bdi").text_content()]
        assert len(steps) == expected
        for t in (len(steps) - 1, 3, 0):
            scrub(page, t)
            step = steps.iloc[t]
            assert page.locator("#step").text_content() == f"Step {t} of {len(steps) - 1}"
            assert list(map(float, readings(page).values())) == pytest.approx(
                [step["rewards"], t + 1, step["actions"], *step["obs"]], rel=1e-5
            )


def test_sorting(visit):
    lengths, totals = [1, 1200, 3, 20, 2, 4], [-5, 9, 10, np.nan, np.inf, 9.00001]
    rewards = np.zeros(sum(lengths))
    rewards[np.cumsum(lengths) - 1] = totals
    page = visit(episodes(lengths, rewards=rewards, ids=["e10", "e9", "e1", "e2", "e3", "e4"]))
    assert column(page, 1) == ["e3", "e1", "e4", "e9", "e10", "e2"]
    for heading, expected in [
        ("Return", "e10 e9 e4 e1 e3 e2"),
        ("Return", "e3 e1 e4 e9 e10 e2"),
        ("Episode", "e1 e2 e3 e4 e9 e10"),
        ("Length", "e10 e3 e1 e4 e2 e9"),
        ("Length", "e9 e2 e4 e1 e3 e10"),
    ]:
        page.locator("th button", has_text=heading).click()
        assert column(page, 1) == expected.split()
    page.locator("#episodes tbody tr", has_text="e2").get_by_role("button").click()
    assert readings(page)["obs[0]"] == "3"


def test_the_frame_on_screen_is_that_of_the_step(visit):
    page = visit(coloured([40, 300, 7]))
    for track, number, steps in [(0, 1, (0, 299, 256, 17)), (2, 2, (6, 1)), (1, 0, (39,))]:
        page.locator("#episode").select_option(index=track)
        for t in steps:
            scrub(page, t)
            assert colour_on_screen(page) == (number, t // 256, t % 256)
            assert readings(page)["reward"] == str(t)


def test_a_thinned_frame_names_its_own_step(visit, monkeypatch):
    monkeypatch.setattr("rollbeam.report.pages.inspection._SNAPSHOT_BYTES", 20_000)
    page = visit(coloured([2500]))
    assert "3 steps at a time" in page.locator("#note").text_content()
    assert "24 steps apart" in page.locator("#note").text_content()
    for stop, t, pictured in [(13, 39, 24), (16, 48, 48), (833, 2499, 2499)]:
        scrub(page, stop)
        assert readings(page)["reward"] == str(t)
        assert page.locator(".when").text_content() == f"at step {pictured:,}"
        assert colour_on_screen(page) == (0, pictured // 256, pictured % 256)


def test_a_curve_is_drawn_where_its_values_are_and_a_click_goes_there(visit):
    page = visit(episodes([50], rewards=(np.arange(50) == 37) * 1.0))
    plot = page.locator(".plot").first
    drawn = np.asarray(Image.open(io.BytesIO(plot.screenshot())).convert("RGB")).astype(int)
    top = drawn[: len(drawn) // 4]
    x = np.flatnonzero((top[..., 2] - top[..., 0] > 40).any(axis=0)).mean()
    plot.click(position={"x": x, "y": 10})
    assert page.locator("#step").text_content() == "Step 37 of 49" and readings(page)["reward"] == "1"
    cursor = plot.evaluate("plot => parseFloat(getComputedStyle(plot, '::after').left)")
    assert cursor == pytest.approx(x, abs=2)


def test_playing_pausing_and_keys(visit, tab):
    tab.clock.install(time=0)
    page = visit(episodes([30]))
    page.clock.pause_at(3600)
    page.locator("#play").click()
    page.clock.run_for(500)
    page.locator("#play").click()
    page.clock.run_for(500)
    assert readings(page)["reward"] == "10"
    page.locator("#scrubber").press("ArrowLeft")
    assert readings(page)["reward"] == "9"
    page.locator("#play").click()
    page.clock.run_for(5000)
    assert readings(page)["reward"] == "29" and page.locator("#play").text_content() == "Play"


@pytest.mark.parametrize("in_notebook", [False, True])
def test_hostile_text_stays_text(visit, tab, tmp_path, in_notebook):
    count, ids = len(HOSTILE), HOSTILE[:-1]
    obs = {name: np.zeros(count * len(ids)) for name in ids}
    batch = episodes([count] * len(ids), ids=ids, obs=obs, new_obs=None, actions=np.array(HOSTILE * len(ids)))
    if in_notebook:
        (tmp_path / "n.html").write_text(f"<meta charset=utf-8>{episodes_html(batch)}", encoding="utf-8")
        tab.goto((tmp_path / "n.html").as_uri())
        page = tab.frame_locator("iframe")
    else:
        page = visit(batch)
    for t, text in enumerate(HOSTILE):
        scrub(page, t)
        assert page.locator(".words").text_content() == text
    assert set(column(page, 1)) == set(ids) and list(readings(page))[2:] == [f"obs.{name}" for name in ids]
    assert page.locator("script").count() == 2 and not page.locator("img:not(.chart)").count()


def test_an_evaluation_in_a_notebook_shows_its_verdicts_and_charts(tab, tmp_path):
    shown = evaluation_html(result_for({HOSTILE[3]: taking(0.75)}))
    (tmp_path / "n.html").write_text(f"<meta charset=utf-8>{shown}", encoding="utf-8")
    tab.goto((tmp_path / "n.html").as_uri())
    page = tab.frame_locator("iframe")
    assert page.locator(".verdict h3 bdi").text_content() == HOSTILE[3]
    assert "17.5" in page.locator(".verdict h3").text_content()
    assert page.locator("img.chart").first.bounding_box()["height"] > 100


def test_nothing_runs_off_a_phones_screen(visit, tab):
    tab.set_viewport_size({"width": 360, "height": 740})
    obs = {"long" * 40: np.zeros((6, 3)), "camera": np.zeros((6, 4, 10, 300), np.uint8)}
    page = visit(episodes([3, 3], "id" * 80, obs=obs, new_obs=None, actions=np.array(["word" * 99] * 6)))
    assert page.evaluate("document.documentElement.scrollWidth") == 360
