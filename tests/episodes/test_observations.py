"""Batches of large observations, against the rows that were put in one at a time."""

import numpy as np
import pytest

from rollbeam.episodes.gather import Gatherer
from rollbeam.episodes.schema import Spec
from rollbeam.episodes.spaces import Tensor
from rollbeam.episodes.step_buffer import StepBuffer

SHAPE, ROW_BYTES = (4, 16, 16), 2 * 4096
SPEC = Spec({"obs": Tensor("float32", SHAPE), "actions": Tensor("int64", ())})


def noise(rng, slots):
    """Random bits, so that there are NaNs of all kinds."""
    return np.frombuffer(rng.bytes(slots * ROW_BYTES // 2), np.float32).reshape(slots, *SHAPE)


def add(buffer, obs, new_obs, numbers, endings, valid):
    columns = {"obs": obs, "actions": numbers, "rewards": numbers / 2, "new_obs": new_obs}
    buffer.add(columns, endings if endings.any() else None, valid)


@pytest.mark.parametrize("seed", range(40))
def test_every_observation_comes_back_also_where_obs_is_not_the_last_new_obs(seed):
    rng = np.random.default_rng(seed)
    slots, max_bytes = int(rng.integers(1, 7)), int(rng.choice([1, 5, 30])) * ROW_BYTES
    buffer, new_obs = StepBuffer(SPEC, slots, "", max_bytes, borrow=True), noise(rng, slots)
    expected, batches = {}, []
    for time in range(70):
        ended, changed, idle = rng.random((3, slots)) < rng.choice([0, 0.02, 0.3])
        obs = np.where(changed[:, None, None, None], noise(rng, slots), new_obs) if changed.any() else new_obs
        new_obs, numbers = noise(rng, slots), time * slots + np.arange(slots)
        for slot in np.flatnonzero(~idle):
            expected[buffer.episode_id(slot), buffer.t[slot]] = obs[slot].tobytes(), new_obs[slot].tobytes()
        add(buffer, obs, new_obs, numbers, (ended & ~idle).astype(np.uint8), ~idle)
        if buffer.full:
            batches += buffer.flush(keep_short=rng.random() < 0.8)
    batches += buffer.flush()
    found = [
        ((piece.ids[0], t), (obs.tobytes(), new_obs.tobytes()))
        for batch in batches
        for piece in batch
        for t, obs, new_obs in zip(piece.t, piece.obs, piece.new_obs, strict=True)
    ]
    assert sorted(found) == sorted(expected.items())
    assert max(batch.num_steps for batch in batches) * ROW_BYTES <= 3 * max_bytes


def test_a_long_piece_holds_each_observation_once_and_is_not_copied_while_it_waits():
    rng, everyone = np.random.default_rng(0), np.ones(2, bool)
    buffer, gatherer, new_obs = StepBuffer(SPEC, 2, "", borrow=True), Gatherer(cut=True), noise(rng, 2)
    for time in range(20):
        obs, new_obs = new_obs.copy() if time == 7 else new_obs, noise(rng, 2)
        add(buffer, obs, new_obs, np.arange(2), np.zeros(2, np.uint8), everyone)
    first, second = buffer.flush()
    assert np.shares_memory(first.obs, first.new_obs) and np.shares_memory(second.obs, second.new_obs)
    assert not list(gatherer.add(first))
    (waited,) = gatherer.drain()
    assert np.shares_memory(waited.obs, first.obs)
