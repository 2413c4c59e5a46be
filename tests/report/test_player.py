import dataclasses
import json
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rollbeam.episodes.batch import Ending
from rollbeam.report.listing import EpisodeSample
from rollbeam.report.pages.episodes import episodes_page
from rollbeam.report.pages.player import player
from tests.report.reading import HOSTILE, Page, pixels
from tests.support.datasets import episodes

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "error::RuntimeWarning")


def shown(batch):
    return Page(episodes_page(batch))


def tracks(read, budget):
    sample = EpisodeSample(10)
    for batch in read():
        sample.add(batch)
    return player(sample.listed(1), batch.schema, read, budget)["tracks"]


def numbers(curve):
    return [float(value) for value in curve["values"]]


@pytest.mark.parametrize("arguments", [(), ("--id-scope", "file")])
def test_the_best_median_and_worst_are_played_with_their_own_steps(report, arguments):
    lengths = np.random.default_rng(0).permutation(np.arange(2, 23)).tolist()
    page = report([episodes(lengths)], *arguments, max_rows_per_file=40)
    assert [row[1:3] for row in page.listed] == [[str(sum(range(n))), str(n)] for n in range(22, 1, -1)]
    played = {int(length): role for _, _, length, _, role in page.listed if role}
    assert list(played) == [22, 21, 20, 13, 12, 11, 4, 3, 2]
    assert (played[22], played[12], played[2]) == ("best", "median", "worst")
    for track, length in enumerate(played):
        t, curves = np.arange(length), page.curves(track)
        assert {name: numbers(curve) for name, curve in curves.items()} == {
            "reward": t.tolist(),
            "reward so far": t.cumsum().tolist(),
            "actions": (t % 2).tolist(),
            "obs[0]": [lengths.index(length)] * length,
            "obs[1]": t.tolist(),
        }


def test_without_rewards_the_longest_median_and_shortest_are_played(report):
    lengths = np.random.default_rng(0).permutation(np.arange(2, 23)).tolist()
    page = report([episodes(lengths, rewards=None, ending=Ending.UNKNOWN)], max_rows_per_file=40)
    assert [int(row[2]) for row in page.listed] == list(range(22, 1, -1))
    played = {int(length): role for _, _, length, _, role in page.listed if role}
    assert [len(track["steps"]) for track in page.tracks] == list(played) == [22, 21, 20, 13, 12, 11, 4, 3, 2]
    assert (played[22], played[12], played[2]) == ("longest", "median", "shortest")
    assert page.root.find(".//th[@aria-sort]/button").text == "Length"


def test_the_task_is_shown_as_text(report):
    tasks = ["pick it up", HOSTILE[3], HOSTILE[4]]
    page = report([episodes([3], extras={"task": np.array(tasks, object)})])
    assert page.tracks[0]["snapshots"] == [[task] for task in tasks]


@pytest.mark.parametrize(
    "nest", [lambda names: names, lambda names: [names], lambda names: {"motors": names}]
)
def test_curves_and_histograms_have_lerobots_names(report, nest):
    batch, names = episodes([3], actions=np.ones((3, 2))), ["pan.pos", HOSTILE[4]]
    features = {"actions": {"names": json.dumps(nest(names))}, "obs": {"names": '["too few"]'}}
    spec = dataclasses.replace(batch.spec, attributes={"features": features})
    page = report([dataclasses.replace(batch, spec=spec)])
    assert list(page.curves())[2:] == ["actions[0] pan.pos", f"actions[1] {names[1]}", "obs[0]", "obs[1]"]
    assert page.figure("actions[0] pan.pos").find("img") is not None


def test_where_picks_the_played_episodes(report):
    page = report([episodes(range(1, 31))], "--where", "eps_id in ('e6', 'e7', 'e20', 'e21')")
    assert [page.curves(n)["obs[0]"]["values"][0] for n in range(len(page.tracks))] == ["21", "20", "7", "6"]


def test_episodes_without_a_whole_return_are_played_but_never_ranked(report):
    batches = [
        episodes([2, 3]),
        episodes([9], "open", Ending.OPEN),
        episodes([8], "headless", first_t=[5]),
        episodes([7], "unpaid", missing={"rewards": np.arange(7) == 2}),
    ]
    page = report(batches)
    assert {row[0]: row[1:] for row in page.listed} == {
        "e1": ["3", "3", "terminated", "best"],
        "e0": ["1", "2", "terminated", "worst"],
        "open0": ["36", "9", "open", "show"],
        "headless0": ["28", "8", "terminated, lacks steps", "show"],
        "unpaid0": ["unknown", "7", "terminated", "show"],
    }
    at = [row[0] for row in page.listed].index
    assert page.tracks[at("headless0")]["steps"] == [str(t) for t in range(5, 13)]
    assert numbers(page.curves(at("headless0"))["reward"]) == list(range(8))
    unpaid = page.curves(at("unpaid0"))
    assert unpaid["reward"]["values"][1:4] == ["1", "unknown", "3"] and unpaid["reward"]["lows"][2] == -1
    assert unpaid["reward so far"]["values"] == ["0", "1"] + ["unknown"] * 5


def test_a_log_whose_episodes_are_mixed_over_files(report, tmp_path):
    (logs := tmp_path / "logs").mkdir()
    for day, steps in enumerate([(0, 1), (2, 3)]):
        lines = [f"u{n},{t},{10 * n + t},1,{n},{t == 3},false" for t in steps for n in range(12)]
        header = "eps_id,t,obs,actions,rewards,terminateds,truncateds"
        (logs / f"{day}.csv").write_text("\n".join([header, *lines]) + "\n")
    page = report(logs)
    assert numbers(page.curves(0)["obs"]) == [110, 111, 112, 113]
    assert numbers(page.curves(8)["obs"]) == [0, 1, 2, 3]


@settings(max_examples=10)
@given(st.integers(1, 5000), st.data())
def test_a_long_episode_keeps_true_values_and_every_spike_however_it_is_cut(length, data):
    rewards = np.zeros(length)
    rewards[spike := data.draw(st.integers(0, length - 1))] = 7
    batch = episodes([length], rewards=rewards, actions=np.arange(length).astype(str))
    cuts = sorted({0, length, *data.draw(st.lists(st.integers(0, length), max_size=5))})
    pieces = data.draw(st.permutations(list(map(batch.slice_rows, cuts, cuts[1:]))))
    (track,) = tracks(lambda: pieces, 2000)
    assert [track] == tracks(lambda: [batch], 2000)
    steps = [int(step.replace(",", "")) for step in track["steps"]]
    assert len(steps) <= 1000 and (steps[0], steps[-1]) == (0, length - 1)
    reward, so_far, _, clock = track["curves"]
    assert numbers(clock) == steps and numbers(so_far) == rewards.cumsum()[steps].tolist()
    assert np.argmax(reward["highs"] or reward["lows"]) == np.searchsorted(steps, spike, "right") - 1
    assert reward["range"] == ("0 to 7" if length > 1 else "always 7")
    for stop, (step, snapshot) in enumerate(zip(steps, track["snapshots"], strict=True)):
        is_kept = stop % track["snapshotStride"] == 0 or step == length - 1
        assert snapshot == ([str(step)] if is_kept else None)


def test_awkward_numbers():
    values = np.array([1.7e308, -1.7e308, np.inf, np.nan, 0, 1234567])
    curve = shown(episodes([6], actions=values, rewards=values)).curves()["actions"]
    assert curve["values"] == ["1.7e+308", "-1.7e+308", "inf", "unknown", "0", "1234567"]
    assert curve["lows"] == [99, 0, -1, -1, 50, 50]


def test_a_long_vector_leaves_room_for_the_other_members_and_the_page_says_so():
    obs = {"a": np.zeros((2, 400)), "b": np.arange(8).reshape(2, 2, 2), "c": np.array([True, False])}
    page = shown(episodes([2], obs=obs, new_obs=None))
    assert numbers(page.curves()["obs.b[1, 0]"]) == [2, 6] and numbers(page.curves()["obs.c"]) == [1, 0]
    assert len(page.curves()) == 3 + 32 and "shows 32 of the 405 numbers of the observation" in page.text


def test_a_vector_made_of_a_tables_columns_has_their_names():
    batch = episodes([2])
    named = dataclasses.replace(batch.spec, names={"obs": ("price", "stock")})
    assert list(shown(dataclasses.replace(batch, spec=named)).curves())[3:] == [
        "obs[0] price",
        "obs[1] stock",
    ]


def test_every_layout_of_images_shows_its_own_pixels(report):
    colour = np.random.default_rng(0).integers(0, 256, (9, 2, 12, 20, 3), np.uint8)
    grey = np.concatenate([colour[..., 0], colour[..., 1]], axis=1)
    stored_and_shown = {
        "last": (colour[:, 0], colour[:, :1]),
        "first": (colour[:, 0].transpose(0, 3, 1, 2), colour[:, :1]),
        "floats": (colour[:, 0] / np.float32(255), colour[:, :1]),
        "grey": (grey[:, 0], grey[:, :1]),
        "one_channel": (grey[:, 0, ..., None], grey[:, :1]),
        "stack_first": (grey, grey),
        "stack_last": (grey.transpose(0, 2, 3, 1), grey),
        "colour_stack": (colour.transpose(0, 1, 4, 2, 3), colour),
    }
    obs = (np.zeros((9, 40)), {name: stored for name, (stored, _) in stored_and_shown.items()})
    snapshots = report([episodes([9], obs=obs, new_obs=None)]).tracks[0]["snapshots"]
    assert len(snapshots) == 9
    for t, snapshot in enumerate(snapshots):
        for pictures, (_, expected) in zip(snapshot, stored_and_shown.values(), strict=True):
            np.testing.assert_array_equal(list(map(pixels, pictures)), expected[t])


@pytest.mark.parametrize(("brightest", "expected"), [(5, [51, 255]), (200, [1, 200])])
def test_all_frames_share_one_brightness_scale(report, brightest, expected):
    grid = np.eye(7, dtype=np.uint8) * np.array([1, brightest], np.uint8)[:, None, None]
    page = report([episodes([2], obs=grid, new_obs=None)], max_rows_per_file=1)
    assert ("Black is 0 and white 5." in page.text) == (brightest == 5)
    for ((picture,),), level in zip(page.tracks[0]["snapshots"], expected, strict=True):
        np.testing.assert_array_equal(pixels(picture), np.eye(7) * level)


def test_a_missing_frame_is_not_a_black_one():
    batch = episodes([2], obs=np.ones((2, 8, 8)), new_obs=None, missing={"obs": np.array([True, False])})
    (missing,), ((picture,),) = shown(batch).tracks[0]["snapshots"]
    assert missing is None and pixels(picture).min() == 255


def test_size_and_memory_do_not_grow_with_large_frames():
    frames = np.random.default_rng(0).integers(0, 256, (2, 300, 600, 3), np.uint8)

    def measure(pieces):
        def read():
            for n in range(pieces):
                ending = Ending.OPEN if n < pieces - 1 else Ending.TERMINATED
                yield episodes([2], ending=ending, obs=frames.copy(), new_obs=None, first_t=[2 * n])

        tracemalloc.start()
        try:
            return tracks(read, 100_000)[0]["snapshots"], tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    (_, few), (snapshots, many) = measure(5), measure(100)
    assert many < 1.2 * few and 40_000 < len(json.dumps(snapshots)) < 102_000
    assert pixels(snapshots[-1][0][0]).shape == (128, 256, 3)


def test_long_hostile_text_is_cut_and_fits_the_budget():
    texts = np.array([*HOSTILE, "bell\a\u202e", *["<" * 3000] * 600])
    page = shown(episodes([len(HOSTILE) + 2], actions=texts[: len(HOSTILE) + 2]))
    expected = [*HOSTILE, r"bell\x07\u202e", "<" * 250 + "…" + "<" * 250]
    assert [text for (text,) in page.tracks[0]["snapshots"]] == expected
    assert len(episodes_page(episodes([len(texts)], actions={"a": texts, "b": texts, "c": texts}))) < 4.1e6
