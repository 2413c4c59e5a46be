import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rollbeam.report.listing import EpisodeSample
from rollbeam.report.profile import StepSample
from tests.support.datasets import episodes


def sampled(batches, size):
    of_episodes, of_steps = EpisodeSample(size), StepSample("obs", size)
    for batch in batches:
        of_episodes.add(batch)
        of_steps.add(batch)
    return of_episodes, of_steps.steps


@settings(max_examples=20)
@given(st.lists(st.integers(1, 9), min_size=1, max_size=12), st.integers(1, 14), st.data())
def test_samples_hold_true_values_however_the_rows_are_cut_and_ordered(lengths, size, data):
    batch = episodes(lengths)
    cuts = sorted({0, batch.num_steps, *data.draw(st.lists(st.integers(0, batch.num_steps), max_size=6))})
    pieces = data.draw(st.permutations(list(map(batch.slice_rows, cuts, cuts[1:]))))
    (at_once, steps_at_once), (in_pieces, steps) = sampled([batch], size), sampled(pieces, size)

    found, returns = in_pieces.whole()
    assert len(found) == min(size, len(lengths)) and found.tolist() == at_once.whole()[0].tolist()
    assert set(found) <= set(lengths) and returns.tolist() == [sum(range(length)) for length in found]
    places = [[int(eps_id[1:]), t] for eps_id, t in zip(steps.ids, steps.first_t, strict=True)]
    assert steps.obs.tolist() == places == steps_at_once.obs.tolist()
    assert len(set(map(tuple, places))) == min(size, sum(lengths))


@pytest.mark.parametrize("seed", range(3))
def test_the_best_and_worst_are_of_all_episodes_and_the_median_of_the_sample(seed):
    rng = np.random.default_rng(seed)
    batch = episodes([3] * 3000, rewards=rng.normal(size=9000))
    returns = dict(zip(batch.ids, batch.rewards.reshape(-1, 3).sum(axis=1), strict=True))
    ranked, sample = sorted(returns, key=returns.get, reverse=True), EpisodeSample(1501)
    for start in rng.permutation(range(0, 9000, 50)):
        sample.add(batch.slice_rows(start, start + 50))
    listed = sample.listed(3)
    ids, roles = [each.eps_id for each in listed], {each.role: each for each in listed}
    assert len(set(ids)) == 1000 and ids[:100] == ranked[:100] and ids[-100:] == ranked[-100:]
    assert [each.reward_sum for each in listed] == pytest.approx(sorted(map(returns.get, ids), reverse=True))
    assert (roles["best"].eps_id, roles["worst"].eps_id) == (ranked[0], ranked[-1])
    assert roles["median"].reward_sum == np.median(sample.whole()[1])
    assert sum(each.is_played for each in listed) == 9


def test_an_episode_that_lacks_its_start_middle_or_end_is_not_whole():
    batch = episodes([4, 4, 4, 5])
    sample, _ = sampled(map(batch.slice_rows, (1, 6, 12), (5, 11, 17)), 10)
    assert len(sample) == 4 and sample.whole()[0].tolist() == [5]


def test_steps_are_drawn_evenly_over_episodes_and_time():
    _, steps = sampled([episodes([100] * 400)], 4000)
    # Four standard errors of a uniform mean.
    assert (
        np.abs(steps.obs.mean(axis=0) - [199.5, 49.5]) < 4 * np.array([400, 100]) / (12 * 4000) ** 0.5
    ).all()


def test_memory_does_not_grow_with_the_episodes():
    def peak(batches):
        tracemalloc.start()
        try:
            _, steps = sampled((episodes([2] * 1000, prefix=f"{n}-") for n in range(batches)), 100)
            return tracemalloc.get_traced_memory()[1] + steps.steps.get_total_buffer_size()
        finally:
            tracemalloc.stop()

    peak(1)
    assert peak(30) < 1.2 * peak(3)
