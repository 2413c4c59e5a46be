"""Fault schedules for `compact`, `delete`, `restore` and `clean`, with both kinds of reader watching.

Five hourly logs make the dataset, and every episode lies in several. So each version must hold the steps of
the first few logs, with all of Bob's or with none.
"""

import contextlib
import io
import itertools
import random
import time
from functools import partial

import pyarrow.parquet as pq
import pytest

import rollbeam as rb
from rollbeam.errors import StorageError
from tests.e2e.faults.harness import Command, failed_clearly, start, watching
from tests.support.servers import CLOUD_KINDS
from tests.support.upkeep import as_steps, episode, everything_in, our_steps, plain_steps, write_log

EPISODES = [episode("ann-1", 10, "ann"), episode("visit", 10, "bob"), episode("ann-2", 5, "ann")]
HOURS = [[row for steps in EPISODES for row in steps[2 * hour :][:2]] for hour in range(5)]
# By the number of logs converted, and whether Bob's steps are there.
CONTENTS = {
    (hours, has_bob): sorted(row for steps in HOURS[:hours] for row in steps if has_bob or row[4] != "bob")
    for hours in range(1, 6)
    for has_bob in (True, False)
}
COMMANDS = {
    "compact": Command("compact", [], {"max_file_size": 12_000}),
    "delete": Command("delete", [], {"where": "user = 'bob'", "yes": True}),
    "restore": Command("restore", [], {"version": 2, "yes": True}),
    "clean": Command("clean", [], {"keep_versions": 0}),
}
# For each command: what is done first to a dataset of four logs, and what the command must leave.
CASES = {
    "compact": ((), (4, True)),
    "delete": ((), (4, False)),
    "restore": (("compact",), (2, True)),
    "clean": (("compact", "delete"), (4, False)),
}
FULL = [pytest.mark.faults, pytest.mark.campaign]


def call(name, url, options=None):
    return getattr(rb, name)(url, **COMMANDS[name].options, storage_options=options)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """The logs, and for each command the dataset that it begins with."""
    folder = tmp_path_factory.mktemp("maintenance")
    for hour, steps in enumerate(HOURS):
        write_log(folder / f"logs/{hour}.csv", steps)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("rollbeam.io.sources.discovery.SETTLE_SECONDS", 0)
        for name, (before, _) in CASES.items():
            for hour in range(4):
                rb.convert(folder / f"logs/{hour}.csv", folder / name)
            for each in before:
                call(each, folder / name)
    return folder


def holding(store, dataset):
    """A fresh place in the store, with a copy of the dataset."""
    store, paths = store.fresh(), [path for path in dataset.rglob("*") if path.is_file()]
    store.filesystem().pipe({f"{store.url}/{path.relative_to(dataset)}": path.read_bytes() for path in paths})
    return store


class Readers:
    """Rollbeam's reader must find whole versions, and a plain one no row twice and no file come back."""

    def __init__(self, store, *, cleans):
        self._store, self._files, self._cleans = store, store.filesystem(), cleans
        self._listed, self._gone, self._steps, self.versions = set(), set(), {}, {}

    def look(self):
        listed = set(self._files.find(f"{self._store.url}/data/"))
        assert not listed & self._gone, "a retired file came back"
        self._listed, self._gone = listed, self._gone | (self._listed - listed)
        for path in listed - self._steps.keys():
            with contextlib.suppress(FileNotFoundError):
                self._steps[path] = as_steps(pq.read_table(io.BytesIO(self._files.cat_file(path))))
        steps = [row for path in listed for row in self._steps.get(path, ())]
        assert len(set(steps)) == len(steps), "a plain reader saw a row twice"

        dataset = rb.open_dataset(self._store.url, storage_options=self._store.direct_options)
        try:
            steps = as_steps(dataset.to_arrow().read_all())
        except StorageError as error:
            assert self._cleans and "`rollbeam clean` has removed" in str(error)
        else:
            (content,) = (key for key, expected in CONTENTS.items() if expected == steps)
            assert self.versions.setdefault(dataset.version, content) == content


def check_history(store, versions):
    """Each version follows from the one before it by its own command."""
    options, before = {"storage_options": store.direct_options}, None
    for each in rb.history(store.url, **options)["versions"]:
        steps = our_steps(store.url, version=each["version"], **options)
        hours, has_bob = now = next(key for key, expected in CONTENTS.items() if expected == steps)
        assert versions.get(each["version"], now) == now and each["steps"] == len(steps)
        if before is not None and each["command"] == "convert":
            assert hours > before[0] and has_bob == before[1]
        elif before is not None:
            assert now == {"delete": (before[0], False), "restore": (2, True)}.get(each["command"], before)
        before = now


def play(store, faults, names, afterwards, content):
    """Inflict `faults`, call `afterwards` in peace, and check every promise. Returns the faults' result."""
    readers, options = Readers(store, cleans="clean" in names), {"storage_options": store.direct_options}
    readers.look()
    with watching(store, readers.look):
        try:
            outcome = faults()
        finally:
            if store.proxy:
                store.proxy.fault = None
    afterwards()
    readers.look()
    assert our_steps(store.url, **options) == plain_steps(store) == CONTENTS[content]
    check_history(store, readers.versions)
    rb.clean(store.url, older_than=0, keep_versions=0, **options)
    checked, stored = rb.verify(store.url, **options), everything_in(store)
    assert (checked["problems"], checked["warnings"], checked["steps"]) == ([], [], len(CONTENTS[content]))
    assert [path for path in stored if "/_staging/" in path or path.endswith(".retired")] == []
    assert content[1] or [path for path, data in stored.items() if b"'bob'" in data or b"visit" in data] == []
    return outcome


def finished(store, name, **plan):
    return start(COMMANDS[name], store, **plan).result()


def play_one(store, name, faults):
    return play(store, faults, [name], lambda: call(name, store.url, store.direct_options), CASES[name][1])


@pytest.mark.parametrize("store", ["local"], indirect=True)
@pytest.mark.parametrize("name", COMMANDS)
@pytest.mark.parametrize("stride", [29, pytest.param(1, marks=FULL)])
def test_a_crash_at_each_file_operation(folder, store, count, name, stride):
    moments = finished(holding(store, folder / name), name).moments
    assert moments > 30
    for moment in range(moments - 1, -1, -stride):
        fresh = holding(store, folder / name)
        assert play_one(fresh, name, partial(finished, fresh, name, crash_at=moment)).status is None
        count("maintenance: crash at operation")


def kill_at_request(store, name, target):
    """After the request has taken effect. Those under way beside it each take effect or not."""
    writes, rng, running = itertools.count(), random.Random(target), []

    def fault(method, path):
        if method in ("GET", "HEAD") or (number := next(writes)) < target:
            return None
        if number > target:
            return rng.choice(["lost_reply", 500])
        time.sleep(0.05)  # The other moves arrive meanwhile.
        running[0].process.kill()
        return "lost_reply"

    store.proxy.fault = fault
    running.append(start(COMMANDS[name], store))
    return running[0].result().status


@pytest.mark.parametrize(
    ("store", "name", "stride"),
    [
        *zip(CLOUD_KINDS, ("compact", "delete", "restore"), [13] * 3, strict=True),
        *(pytest.param(kind, name, 1, marks=FULL) for kind in CLOUD_KINDS for name in COMMANDS),
    ],
    indirect=["store"],
)
def test_a_kill_at_each_request_that_writes(folder, store, count, name, stride):
    for target in itertools.count(stride // 2, stride):
        fresh = holding(store, folder / name)
        if (status := play_one(fresh, name, partial(kill_at_request, fresh, name, target))) is not None:
            break
        count("maintenance: kill at request")
    assert status == 0 and target > 4


def seeds(local, cloud):
    for kind in ("local", *CLOUD_KINDS):
        for seed in range(local if kind == "local" else cloud):
            is_quick = kind == "local" and seed < 3
            yield pytest.param(kind, seed, marks=FULL[is_quick:])


@pytest.mark.parametrize(("store", "seed"), list(seeds(12, 2)), indirect=["store"])
def test_each_bundle_and_commit_of_a_compaction_twice(folder, store, count, seed):
    store = holding(store, folder / "compact")
    plan = {"twice": ["in turn", "at once"][seed // 2 % 2], "graph": seed % 2, "seed": seed, "pause": 0.002}
    result = play_one(store, "compact", partial(finished, store, "compact", **plan))
    assert result.status == 0, result.errors
    count("maintenance: bundle twice")


@pytest.mark.parametrize(("store", "seed"), list(seeds(120, 8)), indirect=["store"])
def test_racing_a_writer_and_each_other(folder, store, count, seed):
    rng, options = random.Random(f"{store.kind} {seed}"), {"storage_options": store.direct_options}
    store = holding(store, folder / rng.choice(["compact", "restore"]))
    commands = COMMANDS | {"convert": Command("convert", [str(folder / "logs")], {})}
    names = rng.choices([*commands, "convert"], k=rng.randint(2, 5))

    def race():
        runs = {
            start(
                commands[name], store, pause=0.004, seed=rng.random(), repeats=1 + 2 * (name == "clean")
            ): name
            for name in names
        }
        if rng.random() < 0.3:
            victim = rng.choice(list(runs))
            victim.started.wait()
            time.sleep(rng.random() * (0.3 + bool(store.proxy)))
            victim.process.kill()
        for running, name in runs.items():
            if (result := running.result()).status and failed_clearly(result):
                # Only keeping no version can stop one: what it was reading is then gone.
                assert "clean" in names and name in ("restore", "compact", "delete"), result.errors
                assert (
                    "`rollbeam clean` has removed" in result.errors or "not among those kept" in result.errors
                )

    def afterwards():
        rb.convert(folder / "logs", store.url, **options)
        for name in ("delete", "compact"):
            call(name, store.url, store.direct_options)

    play(store, race, names, afterwards, (5, False))
    count("maintenance: racing")
