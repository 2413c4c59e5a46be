import math

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rollbeam.episodes.ids import hash_ids
from rollbeam.estimators import weighting
from rollbeam.estimators.accumulator import Needs, accumulate, sample_counts
from rollbeam.estimators.diagnostics import format_log
from rollbeam.estimators.estimates import number
from rollbeam.estimators.registry import ESTIMATORS, needs_of
from rollbeam.estimators.weighting import BLOCK_CELLS, Target, blocks


def test_counts_are_poisson_and_uncorrelated():
    counts = sample_counts(hash_ids(pa.array([str(i) for i in range(5000)])))
    assert (counts[:, 0] == 1).all()
    draws = counts[:, 1:]
    shares = np.bincount(draws.astype(int).ravel())[:6] / draws.size
    assert shares == pytest.approx([math.exp(-1) / math.factorial(k) for k in range(6)], abs=0.0015)
    between_replicates = np.corrcoef(draws.T) - np.eye(draws.shape[1])
    assert np.abs(between_replicates).max() < 5.5 / math.sqrt(len(draws))
    assert abs(np.corrcoef(draws[1:].ravel(), draws[:-1].ravel())[0, 1]) < 4 / math.sqrt(draws.size)


@given(st.lists(st.integers(1, 9) | st.integers(1, 3000), min_size=1, max_size=40))
def test_blocks_hold_each_row_once_with_little_padding(lengths):
    lengths = np.array(lengths)
    found = list(blocks(lengths))
    rows = np.concatenate([block.rows[block.running] for block in found])
    assert np.array_equal(np.sort(rows), np.arange(lengths.sum()))
    assert sum(block.rows.size for block in found) <= 2 * lengths.sum()


def test_only_a_single_episode_makes_a_block_larger_than_the_cap():
    found = list(blocks(np.array([1] * 3000 + [1000] * 600 + [300_000] * 2)))
    assert [block.rows.shape for block in found if block.rows.size > BLOCK_CELLS] == [(300_000, 1)] * 2


@pytest.mark.parametrize(
    ("spread", "size"), [(0.3, 1.0), (9.0, 1e25), (9.0, 1e-25), (60.0, 1.0), (9.0, 1e-280)]
)
def test_shortcuts_give_what_summing_logarithms_does(monkeypatch, spread, size):
    rng = np.random.default_rng(0)
    lengths = rng.integers(5, 10, 1500)
    rewards, q, v = size * rng.normal(size=(3, lengths.sum())) * (rng.random((3, lengths.sum())) < 0.5)
    ratios = np.where(rng.random(len(q)) < 0.02, -np.inf, spread * rng.normal(size=len(q)))

    def estimates(keys):
        (sums,), _ = accumulate(keys, lengths, rewards, [Target(ratios, q, v)], 0.9, needs_of(ESTIMATORS))
        found = [
            ESTIMATORS[key].samples(sums, 0.9) for key in ("is", "pdis", "wis", "wpdis", "dm", "dr", "wdr")
        ]
        return np.array([(np.sign(s.values[0]), s.scale + math.log(abs(s.values[0]))) for s in found])

    without_replicates = estimates(None)
    monkeypatch.setattr(weighting, "_LEAST_LOG_DISCOUNT", math.inf)
    monkeypatch.setattr("rollbeam.estimators.weighting._EPISODES_FOR_LOOP", math.inf)
    assert without_replicates == pytest.approx(estimates(np.arange(1500, dtype=np.uint64)), abs=1e-10)


def test_mismatched_arrays_are_refused():
    with pytest.raises(ValueError, match="one value per row"):
        accumulate(np.zeros(1, np.uint64), np.array([2]), np.zeros(2), [Target(np.zeros(3))], 1.0, Needs())


def test_numbers_at_the_edges_of_float64():
    assert number(800.0, -1.0) == {"value": None, "sign": -1, "log_abs": 800.0}
    assert number(-800.0) == {"value": None, "sign": 1, "log_abs": -800.0}
    assert number(310 * math.log(10), -1e-20)["value"] == pytest.approx(-1e290)
    assert number(800.0, 0.0) == number(-math.inf) == {"value": 0.0}


def test_logarithms_print_as_numbers():
    assert format_log(math.log(0.25)) == "0.25"
    assert format_log(math.log(2.5) - 500 * math.log(10)) == "2.50e-500"
    assert format_log(math.log(9.999) + 500 * math.log(10)) == "1.00e+501"
    assert format_log(-3e38) == "exp(-3e+38)"
