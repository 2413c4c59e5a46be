import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rollbeam.episodes.schema import Spec
from rollbeam.episodes.spaces import DictOf, Tensor, Text
from rollbeam.episodes.step_buffer import StepBuffer
from rollbeam.episodes.transitions import to_transitions
from rollbeam.errors import DataError

SPEC = Spec({"obs": DictOf((("x", Tensor("int64", (2,))), ("word", Text()))), "actions": Tensor("int64", ())})


def columns_of(numbers):
    def observation(values):
        return {"x": np.stack([values, -values], 1), "word": values.astype(str).astype(object)}

    return {
        "obs": observation(numbers),
        "actions": numbers,
        "rewards": numbers / 2,
        "new_obs": observation(numbers + 1),
    }


@settings(max_examples=80)
@given(st.integers(0, 2**32), st.integers(1, 5), st.integers(1, 60), st.sampled_from([1, 700, 5000, 10**6]))
def test_rows_match_a_list_kept_one_step_at_a_time(seed, slots, steps, max_bytes):
    rng = np.random.default_rng(seed)
    buffer = StepBuffer(SPEC, slots, "run-", max_bytes)
    expected, batches, places = [], [], [(0, 0)] * slots
    for time in range(steps):
        numbers = time * slots + np.arange(slots)
        terminated, truncated, invalid = rng.random((3, slots)) < 0.2
        extra = {"score": numbers * 3} if time % 7 > 2 else {}
        for slot in np.flatnonzero(~invalid):
            (episode, t), number = places[slot], int(numbers[slot])
            assert (buffer.episode_id(slot), buffer.t[slot]) == (f"run-{slot}-{episode}", t)
            expected.append(
                {
                    "eps_id": f"run-{slot}-{episode}",
                    "t": t,
                    "obs": {"x": [number, -number], "word": str(number)},
                    "actions": number,
                    "rewards": number / 2,
                    "new_obs": {"x": [number + 1, -number - 1], "word": str(number + 1)},
                    "terminateds": terminated[slot],
                    "truncateds": truncated[slot],
                    "score": number * 3 if extra else None,
                }
            )
            places[slot] = (episode + 1, 0) if terminated[slot] or truncated[slot] else (episode, t + 1)
        endings = ((terminated + 2 * truncated) * ~invalid).astype(np.uint8)
        buffer.add({**columns_of(numbers), **extra}, endings if endings.any() else None, ~invalid)
        numbers[:] = -1
        if buffer.full:
            batches += buffer.flush(keep_short=rng.random() < 0.8)
    batches += buffer.flush()
    rows = [{"score": None, **row} for batch in batches for row in to_transitions(batch).to_pylist()]
    assert sorted(rows, key=lambda row: row["actions"]) == expected
    assert buffer.flush() == []


def test_a_short_running_episode_waits_for_its_end_but_only_through_one_flush():
    buffer, no = StepBuffer(SPEC, 2, ""), np.zeros(2, bool)
    pieces = []
    for ends in ([[True, False], [True, False]], [[True, False]], [[False, True]]):
        for terminated in ends:
            buffer.add(columns_of(np.arange(2)), np.array(terminated, np.uint8), ~no)
        (batch,) = buffer.flush(keep_short=True)
        pieces.append(list(zip(batch.ids, batch.first_t.tolist(), batch.lengths.tolist(), strict=True)))
    assert pieces == [[("0-0", 0, 1), ("0-1", 0, 1)], [("0-2", 0, 1), ("1-0", 0, 3)], [("1-0", 3, 1)]]


def test_text_counts_towards_the_size():
    buffer, no = StepBuffer(SPEC, 1, "", max_bytes=10_000), np.zeros(1, bool)
    states = []
    for _ in range(3):
        buffer.add({**columns_of(np.arange(1)), "infos": np.array(["x" * 4000], object)}, None, ~no)
        states.append(buffer.full)
    assert states == [False, False, True]


@pytest.mark.parametrize("changed", [np.zeros(2), np.zeros((2, 1), np.int64), np.zeros(1, np.int64)])
def test_a_column_that_changes_type_is_refused_and_earlier_steps_are_kept(changed):
    buffer, no = StepBuffer(SPEC, 2, ""), np.zeros(2, bool)
    buffer.add({**columns_of(np.arange(2)), "score": np.array([5, 6])}, None, ~no)
    with pytest.raises(DataError, match="score: expected a row of int64 for each slot"):
        buffer.add({**columns_of(np.arange(2)), "score": changed}, None, ~no)
    assert buffer.flush()[0].column("score").tolist() == [5, 6]
