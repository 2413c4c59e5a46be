"""The shared parts, against values worked out by hand."""

import collections
import math
import threading

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from rollbeam.learning.impact import next_values, vtrace_advantages
from rollbeam.learning.networks import TargetNetwork, ValueHead, clipped_gradients, descend, mlp
from rollbeam.learning.settings import AdaptiveKl, Schedule
from rollbeam.learning.training import CircularBuffer


def drain(buffer):
    buffer.close()
    return list(iter(buffer.sample, None))


def test_each_batch_is_given_out_its_number_of_times():
    buffer = CircularBuffer(3, 2)
    for name in "abc":
        buffer.add(name, 10)
    assert sorted(drain(buffer)) == list("aabbcc")
    stats = buffer.stats
    assert (stats.added_steps, stats.sampled_steps, stats.dropped_steps, stats.batches) == (30, 60, 0, 0)
    assert stats.add_seconds > 0
    assert stats.sample_seconds > 0


def test_a_full_buffer_drops_the_oldest_and_counts_the_uses_it_lost():
    buffer = CircularBuffer(2, 3)
    buffer.add("a", 10)
    assert buffer.sample() == "a"
    buffer.add("b", 7)
    buffer.add("c", 5)
    assert buffer.stats.dropped_steps == 2 * 10
    buffer.add("d", 1)
    assert buffer.stats.dropped_steps == 2 * 10 + 3 * 7
    assert sorted(drain(buffer)) == list("cccddd")


def test_sampling_is_uniform_over_batches_whatever_uses_they_have_left():
    buffer = CircularBuffer(4, 10_000)
    buffer.add("a", 1)
    for _ in range(8000):
        buffer.sample()
    for name in "bcd":
        buffer.add(name, 1)
    counts = collections.Counter(buffer.sample() for _ in range(4000))
    assert all(abs(counts[name] - 1000) < 110 for name in "abcd")  # Four standard deviations.


def test_a_reader_sleeps_until_a_batch_comes(monkeypatch):
    waits, asleep, wait = [], threading.Event(), threading.Condition.wait
    buffer, got = CircularBuffer(1, 1), []
    reader = threading.Thread(target=lambda: got.append(buffer.sample()))

    def watched(condition, timeout=None):
        if threading.current_thread() is reader:
            waits.append(timeout)
            asleep.set()
        return wait(condition, timeout)

    monkeypatch.setattr(threading.Condition, "wait", watched)
    reader.start()
    assert asleep.wait(30)
    buffer.add("a", 1)
    reader.join(30)
    assert (got, waits) == (["a"], [None])


@pytest.mark.parametrize("wait", [True, False])
def test_threads_lose_and_repeat_nothing(wait):
    buffer, seen = CircularBuffer(3, 2), []

    def add(first):
        for number in range(first, first + 300):
            buffer.add(number, 1, wait=wait)

    writers = [threading.Thread(target=add, args=(first,)) for first in (0, 300, 600)]
    readers = [threading.Thread(target=lambda: seen.extend(list(iter(buffer.sample, None)))) for _ in "ab"]
    for thread in writers + readers:
        thread.start()
    for thread in writers:
        thread.join()
    buffer.close()
    for thread in readers:
        thread.join()
    assert max(collections.Counter(seen).values()) == 2
    assert len(seen) + buffer.stats.dropped_steps == 1800
    assert not wait or len(seen) == 1800


def test_a_schedule_is_linear_and_holds_its_ends():
    schedule = Schedule.parse("100:1,200:3,1e3:0")
    assert [schedule.at(t) for t in (0, 100, 125, 200, 600, 1000, 10**9)] == [1, 1, 1.5, 3, 1.5, 0, 0]
    assert Schedule.parse("3e-4").at(10**9) == 3e-4
    assert Schedule.parse(str(schedule)) == schedule


@pytest.mark.parametrize("text", ["", "fast", "5:1,5:2", "9:1,2:1", "0:-1", "0:nan", "inf", "0:1:2", "0:1,7"])
def test_a_bad_schedule_is_refused(text):
    with pytest.raises(ValueError):
        Schedule.parse(text)


@pytest.mark.parametrize(
    ("kl", "after"), [(0.021, 0.3), (0.02, 0.2), (0.005, 0.2), (0.0049, 0.1), (math.nan, 0.2)]
)
def test_the_kl_coefficient_follows_the_divergence(kl, after):
    penalty = AdaptiveKl(0.2, 0.01)
    penalty.update(kl)
    assert penalty.coefficient == pytest.approx(after)


def test_the_kl_coefficient_recovers_from_a_long_calm():
    penalty = AdaptiveKl(0.2, 0.01)
    for kl in [0.0] * 5000 + [1.0] * 20:
        penalty.update(kl)
    assert 1 < penalty.coefficient < 10


@pytest.mark.parametrize(("tau", "expected"), [(1.0, [10, 10]), (0.25, [4, 5.5])])
def test_a_target_network_moves_by_tau(tau, expected):
    source = nn.Linear(1, 1)
    source.register_buffer("statistic", torch.tensor(2.0))
    nn.init.constant_(source.weight, 2.0)
    target = TargetNetwork(source, tau)
    nn.init.constant_(source.weight, 10.0)
    source.statistic.fill_(10.0)
    assert target.network.weight.item() == 2
    for value in expected:
        target.update()
        assert (target.network.weight.item(), target.network.statistic.item()) == (value, value)
    target.synchronise()
    assert target.network.weight.item() == 10


@pytest.mark.parametrize(
    ("given", "norm", "after"),
    [
        ([3, 4], 5, [0.6, 0.8]),
        ([0.3, 0.4], 0.5, [0.3, 0.4]),
    ],
)
def test_gradients_are_clipped_by_their_joint_norm(given, norm, after):
    weights = [nn.Parameter(torch.zeros(1)) for _ in given]
    assert clipped_gradients(torch.cat(weights) @ torch.tensor(given).float(), weights, 1.0) == pytest.approx(
        norm
    )
    assert [weight.grad.item() for weight in weights] == pytest.approx(after)


@pytest.mark.parametrize("wild", [math.nan, math.inf])
def test_a_step_is_adams_and_a_non_finite_one_is_skipped(wild):
    weight = nn.Parameter(torch.tensor([1.0]))
    optimiser = torch.optim.Adam([weight])
    assert descend(optimiser, 3 * weight.sum(), 0.1, 100.0) == 3
    assert weight.item() == pytest.approx(0.9)  # Adam's first step is the rate itself.
    assert descend(optimiser, wild * weight.sum(), 0.15, 100.0) == pytest.approx(wild, nan_ok=True)
    assert weight.item() == pytest.approx(0.9)
    descend(optimiser, weight.sum(), 0.2, 100.0)
    mean, square = (0.9 * 0.3 + 0.1) / (1 - 0.9**2), (0.999 * 0.009 + 0.001) / (1 - 0.999**2)
    assert weight.item() == pytest.approx(0.9 - 0.2 * mean / math.sqrt(square), rel=1e-5)


def test_the_value_head_keeps_its_outputs_as_it_learns_their_size():
    head, hidden = ValueHead(mlp(3, 8, 1, 1.0)), torch.randn(5, 3, generator=torch.Generator().manual_seed(0))
    before = head(hidden)
    head.observe(np.array([-110.0, -90.0]), errors=np.array([1.0, -1.0]))
    assert (head.shift.item(), head.scale.item()) == pytest.approx((-100, 10))
    torch.testing.assert_close(head(hidden), before, atol=1e-4, rtol=0)
    assert head.loss(torch.tensor([-80.0]), torch.tensor([-100.0])).item() == pytest.approx(2)


def test_only_a_termination_stops_the_bootstrap():
    # Three pieces: terminated, truncated, and cut at the fragment's end.
    values, bootstrap = np.array([1.0, 2, 3, 4, 5]), np.array([10.0, 20, 30])
    following = next_values(values, bootstrap, np.array([0, 2, 3, 5]), np.array([True, False, False]))
    assert following.tolist() == [2, 0, 20, 5, 30]


def test_vtrace_on_two_steps():
    # The ratios are 0.5 and 3, cut to 1. The errors are 1 + 0.5 * 4 - 2 = 1 and 2 + 0.5 * 10 - 4 = 3.
    arrays = np.log([0.5, 3]), np.array([1.0, 2]), np.array([2.0, 4]), np.array([4.0, 10]), np.array([0, 2])
    assert vtrace_advantages(*arrays, 0.5, 0.8) == pytest.approx([0.5 * 1 + 0.5 * 0.8 * 0.5 * 3, 3])


@settings(max_examples=30)
@given(st.lists(st.integers(1, 20), min_size=1, max_size=5), st.integers(0, 999))
def test_vtrace_equals_the_papers_sum(lengths, seed):
    log_ratios, rewards, v_t, v_tp1 = np.random.default_rng(seed).normal(size=(4, sum(lengths)))
    offsets, cut = np.cumsum([0, *lengths]), np.minimum(np.exp(log_ratios), 1)
    errors = cut * (rewards + 0.9 * v_tp1 - v_t)
    expected = [
        sum(0.9 ** (t - s) * np.prod(0.7 * cut[s:t]) * errors[t] for t in range(s, stop))
        for stop, length in zip(offsets[1:], lengths, strict=True)
        for s in range(stop - length, stop)
    ]
    assert vtrace_advantages(log_ratios, rewards, v_t, v_tp1, offsets, 0.9, 0.7) == pytest.approx(expected)
