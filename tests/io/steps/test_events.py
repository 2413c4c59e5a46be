"""Reading events and holding an episode's steps, without Beam."""

import datetime
import json
import pathlib
import pickle
import random
import subprocess
import sys

import msgpack
import msgpack_numpy
import numpy as np
import pyarrow as pa
import pytest

import rollbeam as rb
from rollbeam.acting.environments import EnvMaker
from rollbeam.episodes.gather import StepSet
from rollbeam.episodes.infos import decode_info
from rollbeam.episodes.transitions import to_transitions
from rollbeam.errors import DataError
from rollbeam.io.steps.events import assembly
from rollbeam.io.steps.events.assembly import Arrival, Assembly, AssemblyState
from rollbeam.io.steps.events.columns import StepEvent
from rollbeam.io.steps.events.dead_letters import DeadLetter
from rollbeam.io.steps.events.reader import EventReader
from rollbeam.io.steps.events.wire import parse
from rollbeam.io.storage.location import Location
from tests.support import datasets
from tests.support.cli import stored_rows
from tests.transforms.streaming.running import event


def reader(folder, **options):
    return EventReader(Location.of(folder / "columns.json"), **options)


def batch_of(folder, events):
    steps = (reading := reader(folder)).read(events)
    return reading.columns.batch(steps)


def packed(**changes):
    return msgpack.packb(json.loads(event("e", 0)) | changes, default=msgpack_numpy.encode)


def test_msgpack_numpy_reads_what_encode_step_writes():
    obs = {"image": np.arange(24, dtype=np.uint8).reshape(2, 3, 4).T, "pair": (np.float32(0.1), "é")}
    encoded = rb.encode_step(7, np.int64(3), obs=obs, actions=np.int8(1), infos={"at": np.ones(2)})
    found = msgpack.unpackb(encoded, object_hook=msgpack_numpy.decode)
    np.testing.assert_array_equal(found["obs"]["image"], obs["image"], strict=True)
    assert (found["eps_id"], found["t"], found["obs"]["pair"]) == (7, 3, [np.float32(0.1), "é"])
    assert type(found["actions"]) is np.int8 and decode_info(found["infos"])["at"].tolist() == [1, 1]


def test_encoding_does_not_load_beam():
    code = "import sys, rollbeam; rollbeam.encode_step(1, 0, obs=0, actions=0); print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert "msgpack" in modules and "apache_beam" not in modules and "pyarrow" not in modules


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"obs": np.array([{}])}, "cannot be encoded"),
        ({"obs": np.ma.masked_all(2)}, "masked"),
        ({"obs": np.zeros(10_000_001, np.uint8)}, "over the limit"),
        ({"terminated": True}, "Name it 'terminateds'"),
        ({"t": -1}, "t is -1"),
    ],
)
def test_a_producer_hears_of_its_mistake(changes, message):
    with pytest.raises(rb.RollbeamError, match=message):
        rb.encode_step(**{"eps_id": "e", "t": 0, "obs": 0, "actions": 0} | changes)


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return pathlib.Path.touch, (self.path,)


def test_an_object_array_is_never_unpickled(tmp_path):
    poison = packed(infos={"x": np.array([Trap(tmp_path / "ran")])})
    assert "pickles are never loaded" in reader(tmp_path).read([poison])[0]
    assert not (tmp_path / "ran").exists()
    msgpack.unpackb(poison, object_hook=msgpack_numpy.decode)
    assert (tmp_path / "ran").exists()


BAD = [
    (b"", "neither a msgpack map nor JSON"),
    (b"[1]", "not a map"),
    (b"[" * 100_000, "neither a msgpack map nor JSON"),
    (packed()[:-3], "neither a msgpack map nor JSON"),
    (b" " * 10_000_001, "over the limit of 10,000,000"),
    (event(None, 0), "eps_id is missing"),
    (event("\ud800", 0), "eps_id is"),
    (event("e", 0).replace(b'"t": 0', b'"t": true'), "t is True"),
    (event("e", 2**63), "t is 9223372036854775808"),
    (event("e", 0, obs=None), "obs is missing"),
    (event("e", 0, obs=[1, None]), "obs is a list of 2"),
    (event("e", 0, obs=["1", "2"]), "obs is a list of 2"),
    (event("e", 0, obs=[[1], [2]]), "shape (2, 1)"),
    (event("e", 0, obs=[1e39, 0]), "value 1e+39"),
    (packed(obs=np.array([0.1, 0.2])), "float64 value 0.1"),
    (packed(obs={b"nd": True, b"type": "<f4", b"shape": [-1], b"data": bytes(8)}), "shape"),
    (event("e", 0, actions=2**63), "value 9223372036854775808"),
    (event("e", 0, rewards=2**53 + 1), "value 9007199254740993"),
    (event("e", 0, rewards=float("nan")), "rewards is NaN"),
    (event("e", 0, terminateds="false"), "terminateds is 'false'"),
    (event("e", 0, terminateds=2), "value 2"),
    (event("e", 0, done=True), "Name it 'terminateds'"),
    (event("e", 0, infos="{broken"), "infos cannot be stored"),
    (event("e", 0, infos='"\ud800"'), "infos is"),
    (event("e", 0, timestamp=1.7e12), "Give Unix seconds"),
    (event("e", 0, site="x"), "'site' cannot be one more"),
]


@pytest.mark.parametrize(("bad", "reason"), BAD, ids=[reason for _, reason in BAD])
def test_what_does_not_fit_is_refused_with_its_reason(tmp_path, bad, reason):
    first = packed(obs=np.zeros(2, np.float32))
    assert isinstance((reading := reader(tmp_path, tags=("site",))).read([first])[0], StepEvent)
    assert reason in reading.read([bad])[0]


def test_damaged_events_are_refused_or_can_be_written(tmp_path):
    """Each is also tried as a stream's first event, which decides its columns."""
    rng, obs = random.Random(0), {"v": np.ones((2, 2), np.float32), "pair": (np.int8(1), "word"), "none": {}}
    sound = [
        rb.encode_step("e", 1, obs=obs, actions=2, new_obs=obs, rewards=1, infos={"a": 1}, vf=np.float16(1)),
        event("e", 1, infos={"a": [1]}, timestamp="2030-01-02T03:04:05Z", state={"h": [[1, 2]], "s": "x"}),
    ]
    accepted = 0
    for number in range(500):
        damaged = bytearray(sound[number % 2])
        for _ in range(rng.randint(1, 2)):
            damaged[rng.randrange(len(damaged))] = rng.choice([rng.randrange(256), *b'[]{}"0-\x90\x80\xc0'])
        reading = EventReader(Location.of(tmp_path / f"{number}.json"))
        if (
            isinstance(step := reading.read([bytes(damaged)])[0], StepEvent)
            and (accepted := accepted + 1) < 15
        ):
            assert datasets.write(tmp_path / str(number), [reading.columns.batch([step])]).totals.steps == 1
    assert 15 < accepted < 250


def test_extreme_values_that_pass_can_be_committed(tmp_path):
    extremes = {"nan": np.nan, "most": np.uint64(2**64 - 1), "long": np.longdouble(1), "text": "\0" * 9999}
    extremes |= {"empty": [], "a.b": {}, "low": -np.inf, "half": np.float16(np.inf)}
    events = [
        packed(t=2**53 - 1, rewards=np.inf, timestamp="0001-01-01", **extremes),
        packed(eps_id="f", rewards=-np.inf, timestamp="9999-12-31", action_logp=np.nan, **extremes),
    ]
    datasets.write(tmp_path / "rows", [batch_of(tmp_path, events)])
    rows = stored_rows(tmp_path / "rows")
    assert rows["rewards"].to_pylist() == [np.inf, -np.inf] and rows["most"].to_pylist() == [2**64 - 1] * 2


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"obs": json.loads("[" * 64 + "0" + "]" * 64)}, "nested over 16 levels"),
        ({"obs": ["word"] * 2000}, "over 1,024 separate values"),
        ({"obs": {"": 1}}, "Send numbers"),
        ({"OBS": 1}, "cannot name a column"),
    ],
)
def test_an_event_that_no_dataset_could_hold_does_not_settle_the_columns(tmp_path, changes, reason):
    assert reason in reader(tmp_path).read([event("e", 0, new_obs=None, **changes)])[0]
    assert isinstance(reader(tmp_path).read([event("e", 0)])[0], StepEvent)


def test_json_without_spaces_follows_the_documented_rule(tmp_path):
    first = event("e", 0, obs={"cell": 3, "at": [0, 0]}, new_obs=None, vf=1, weights_seq_no=2, on=True)
    later = event("e", 1, obs={"at": [0.5, 1], "cell": 4.0}, new_obs=None, vf=0.25, timestamp=60)
    reader(tmp_path).read([first])
    rows = to_transitions(batch_of(tmp_path, [b"\xef\xbb\xbf" + first + b"\r\n", later]))
    assert rows["vf"].to_pylist() == [1, None] and rows["vf_float64"].to_pylist() == [None, 0.25]
    assert rows["obs"].to_pylist() == [{"at": [0, 0], "cell": 3}, {"at": [0.5, 1], "cell": 4}]
    names = "actions", "vf_float64", "weights_seq_no", "on"
    assert [rows[name].type for name in names] == [pa.int64(), pa.float64(), pa.int64(), pa.bool_()]
    assert rows["timestamp"].to_pylist() == [None, datetime.datetime(1970, 1, 1, 0, 1, tzinfo=datetime.UTC)]


def test_each_kind_of_end_is_kept(tmp_path):
    flags = [(False, False), (True, False), (False, True), (True, True), (None, None)]
    events = [event(n, 0, terminateds=one, truncateds=other) for n, (one, other) in enumerate(flags)]
    datasets.write(tmp_path / "rows", [batch_of(tmp_path, events)])
    assert [
        (row["terminateds"], row["truncateds"]) for row in stored_rows(tmp_path / "rows").to_pylist()
    ] == flags


def test_workers_agree_on_the_commonest_columns_of_the_first(tmp_path):
    odd = event("x", 0, obs=[1], new_obs=[1])
    assert [type(step) for step in reader(tmp_path).read([odd, event(1, 0), event(2, 0)])] == [
        str,
        StepEvent,
        StepEvent,
    ]
    assert "does not fit this stream's float64[2]" in reader(tmp_path).read([odd])[0]


def test_spaces_that_contradict_the_dataset_are_an_error_and_not_dead_letters(tmp_path):
    datasets.write(tmp_path / "rows", [datasets.episodes([1])])
    declared = EnvMaker("CartPole-v1", {}).inspect().spec
    with pytest.raises(rb.RollbeamError, match="Leave spaces out"):
        reader(tmp_path, declared=declared, like=Location.of(tmp_path / "rows")).read([event(1, 0)])


def test_runs_behave_as_a_set_of_steps():
    rng = random.Random(0)
    for _ in range(100):
        runs, steps = StepSet(), set()
        for _ in range(15):
            first, stop = sorted(rng.sample(range(12), 2))
            assert runs.overlaps(first, stop) == bool(steps & set(range(first, stop)))
            if rng.random() < 0.3:
                runs.cut(first)
                steps = {t for t in steps if t < first}
            else:
                runs.add(first, stop := min(stop, first + 2))
                steps |= set(range(first, stop))
            assert {t for t in range(13) if t in runs} == steps and runs.stop == max(steps, default=-1) + 1
            assert len(runs) == sum(t - 1 not in steps for t in steps)


class Bag(list):
    add = list.append

    def read(self):
        return self


class Episode:
    def __init__(self):
        self.held, self.digests, self.out, self.refused = Bag(), Bag(), [], {}
        self.assembly = Assembly("e", AssemblyState(), self.held, self.digests, 1)

    def send(self, t, ends=False, size=0):
        for output in self.assembly.add(Arrival(t, ends, bytes([ends]) * 8, b"%*d" % (size, t)), 0):
            if isinstance(output, DeadLetter):
                self.refused[int(output.event)] = output.reason
            else:
                self.out += map(int, output)

    def expire(self):
        self.out += map(int, self.assembly.expire())

    @property
    def size(self):
        return len(pickle.dumps([self.assembly.progress, list(self.held), list(self.digests)]))


def test_each_step_goes_out_once_in_any_order_and_through_any_time_outs(monkeypatch):
    for seed in range(300):
        rng, episode = random.Random(seed), Episode()
        monkeypatch.setattr(assembly, "PIECE_STEPS", rng.randint(1, 12))
        length = rng.randint(1, 20)
        arrivals = [t for t in range(length) for _ in range(rng.randint(1, 3))]
        for t in rng.sample(arrivals, len(arrivals)):
            episode.send(t, t == length - 1)
            if episode.held and rng.random() < 0.1:
                episode.expire()
        assert sorted(episode.out) == list(range(length)) and not episode.refused and not episode.held


def test_state_stays_bounded_when_step_0_never_comes(monkeypatch):
    monkeypatch.setattr(assembly, "COMPARED_STEPS", 100)
    episode, sizes = Episode(), []
    for t in range(1, 400):
        episode.send(t, size=100_000)
        sizes.append(sum(len(arrival.event) for arrival in episode.held))
    episode.expire()
    assert max(sizes) < assembly.PIECE_BYTES and episode.size < 2000 and episode.out == list(range(1, 400))
    for t in (1, 399, 0):
        episode.send(t)
    episode.expire()
    assert episode.out[399:] == [0] and list(episode.refused) == [1] and "too long ago" in episode.refused[1]


def test_gaps_are_limited_but_can_still_be_filled(monkeypatch):
    monkeypatch.setattr(assembly, "MOST_RUNS", 3)
    episode = Episode()
    for t in (0, 2, 4, 6, 5, 1, 8):
        episode.send(t)
    episode.expire()
    assert episode.out == [0, 1, 2, 4, 5, 8] and list(episode.refused) == [6]


def test_an_end_removes_later_steps_unless_they_have_gone_out():
    held, gone = Episode(), Episode()
    for episode in (held, gone):
        episode.send(0)
        episode.send(5)
    gone.expire()
    for episode in (held, gone):
        episode.send(1, ends=True)
    assert (held.out, list(held.refused)) == ([0, 1], [5]) and "ended at step 1" in held.refused[5]
    assert (gone.out, list(gone.refused)) == ([0, 5], [1]) and "step 5 has already gone" in gone.refused[1]


def test_a_probability_is_stored_as_its_logarithm():
    step = {"eps_id": "a", "t": 0, "obs": 0.5, "actions": 1}
    assert parse(json.dumps(step | {"action_prob": 0.25}).encode())[2]["action_logp"] == np.log(0.25)
    with pytest.raises(DataError, match="action_prob is 0"):
        parse(json.dumps(step | {"action_prob": 0}).encode())
