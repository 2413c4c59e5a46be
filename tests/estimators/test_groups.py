import collections

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from rollbeam.estimators.periods import KeyedSums, RangeSums

KEYS = st.integers(-2, 2) | st.integers(-(2**63), 2**63 - 1)


@given(st.lists(st.tuples(KEYS, st.integers(0, 1), st.integers(0, 9)), min_size=2, max_size=60), st.data())
def test_keyed_sums_are_those_of_a_counter(rows, data):
    cut, expected = data.draw(st.integers(1, len(rows) - 1)), collections.Counter()
    for first, second, value in rows:
        expected[first, second] += value
    parts = [np.array(part).T for part in (rows[:cut], rows[cut:])]
    found = KeyedSums.joined([KeyedSums.of(part[:2], part[2:]) for part in parts])
    assert list(zip(map(tuple, found.keys.T.tolist()), found.sums[0], strict=True)) == sorted(
        expected.items()
    )


@given(st.lists(st.integers(-40, 40) | st.integers(-(2**40), 2**40), min_size=2, max_size=60), st.data())
def test_ranges_are_the_finest_that_fit_however_they_are_merged(keys, data):
    cut, keys = data.draw(st.integers(1, len(keys) - 1)), np.array(keys)
    first, second = (RangeSums.of(5, 1.0 * part, [], [np.ones(len(part))]) for part in np.split(keys, [cut]))
    shift = next(shift for shift in range(64) if len(set(keys >> shift)) <= 5)
    assert first.merged(second).total[0].tolist() == np.unique(keys >> shift, return_counts=True)[1].tolist()
