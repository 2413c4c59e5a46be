"""Seeded random sequences of every operation on a dataset, against a plain list of steps."""

import copy
import random
import shutil
from dataclasses import dataclass, field

import pytest

import rollbeam as rb
from rollbeam.errors import UsageError
from rollbeam.io.dataset import compaction, sorted_rows
from tests.support.upkeep import episode, everything_in, our_steps, plain_steps, write_log

USERS = [f"user-{name}" for name in ("ann", "bob", "cyd", "dee")]


@dataclass
class Content:
    steps: list = field(default_factory=list)
    converted: set = field(default_factory=set)
    deleted: set = field(default_factory=set)


class Model:
    def __init__(self, seed, store, folder):
        self.rng, self.store, self.logs = random.Random(seed), store, folder
        self.options = {"storage_options": store.direct_options}
        self.numbered, self.files, self.running = seed % 2 == 0, {}, []
        self.now, self.versions, self.last_rewrite = Content(), {0: Content()}, 0

    def log_and_convert(self):
        number, steps = len(self.files), []
        for n in range(self.rng.randint(1, 3)):
            self.running.append(episode(f"e{number}-{n}", self.rng.randint(1, 7), self.rng.choice(USERS)))
        for rest in self.running:
            count = self.rng.randint(1, 3)
            steps, rest[:] = steps + rest[:count], rest[count:]
        self.running, self.files[number] = list(filter(None, self.running)), steps
        write_log(self.logs / f"{number:03d}.csv", steps, numbered=self.numbered)
        self.convert()

    def convert(self):
        limit = self.rng.choice([None, 4])
        done = rb.convert(self.logs, self.store.url, max_rows_per_file=limit, **self.options)
        new = [row for n in self.files.keys() - self.now.converted for row in self.files[n]]
        new = [row for row in new if row[0] not in self.now.deleted]
        assert done["steps"] == len(new)
        self.now.steps, self.now.converted = self.now.steps + new, set(self.files)

    def compact(self):
        choices = {
            "max_rows_per_file": 8,
            "layout": "compact",
            "compress": {"*": "snappy"},
            "where": "length > 3",
        }
        chosen = {name: value for name, value in choices.items() if self.rng.random() < 0.3}
        if not self.now.steps:
            chosen.pop("where", None)
        if (done := rb.compact(self.store.url, **chosen, **self.options))["files"]:
            self.last_rewrite = done["version"]

    def delete(self):
        if self.now.steps:
            user = self.rng.choice(USERS)
            done = rb.delete(self.store.url, f"user = '{user}'", yes=True, **self.options)
            gone = [row for row in self.now.steps if row[4] == user]
            assert (done["episodes"], done["steps"]) == (len({row[0] for row in gone}), len(gone))
            self.now.deleted |= {row[0] for row in gone}
            self.now.steps = [row for row in self.now.steps if row[4] != user]
            self.last_rewrite = done["version"] if gone else self.last_rewrite

    def restore(self):
        version = self.rng.choice(list(self.versions))
        done = rb.restore(self.store.url, version, yes=True, **self.options)
        self.now = copy.deepcopy(self.versions[version])
        self.last_rewrite = done["version"] if done["changed"] else self.last_rewrite

    def clean(self):
        assert rb.clean(self.store.url, keep_versions=0, **self.options)["oldest_version"] == max(
            self.last_rewrite, 1
        )
        for version in [each for each in self.versions if each < self.last_rewrite]:
            del self.versions[version]
            with pytest.raises(UsageError, match="not among those kept"):
                rb.open_dataset(self.store.url, version=version, **self.options)
        kept = {value for content in self.versions.values() for row in content.steps for value in row[:5:4]}
        stored = b"".join(everything_in(self.store).values())
        for value in {value for steps in self.files.values() for row in steps for value in row[:5:4]} - kept:
            assert value.encode() not in stored

    def lose_a_cache(self):
        if not self.store.proxy:
            shutil.rmtree(f"{self.store.url}/_index", ignore_errors=True)
        self.store.location("_commits/checkpoint.json.gz").delete()

    def check(self):
        url, expected = self.store.url, sorted(self.now.steps)
        assert our_steps(url, **self.options) == plain_steps(self.store) == expected
        ids, ended = {row[0] for row in expected}, {row[0] for row in expected if row[-1]}
        found = rb.inspect(url, **self.options)
        assert (found["episodes"], found["open"], found["steps"]) == (
            len(ids),
            len(ids - ended),
            len(expected),
        )
        assert found["reward_sum"] == sum(row[3] for row in expected)
        assert sum(each["steps"] for each in found["origins"]) == len(expected)
        self.versions[found["commits"]] = copy.deepcopy(self.now)
        for eps_id in self.rng.sample(sorted(ids), min(2, len(ids))):
            obs = rb.open_dataset(url, **self.options).episode(eps_id).obs
            assert obs.tolist() == [row[2] for row in expected if row[0] == eps_id]
        earlier = self.rng.choice(list(self.versions))
        assert our_steps(url, version=earlier, **self.options) == sorted(self.versions[earlier].steps)


def play(seed, store, folder, monkeypatch, operations):
    if seed % 3 == 0:  # Several groups, rounds and segments, as in a large dataset.
        monkeypatch.setattr(compaction, "LEAST_GROUP_BYTES", 7000)
        monkeypatch.setattr("rollbeam.io.dataset.options.DEFAULT_FILE_SIZE", 12_000)
        monkeypatch.setattr(sorted_rows, "_SMALL_ROWS", 1)
        monkeypatch.setattr(sorted_rows, "_GROUP_ROWS", 4)
    model = Model(seed, store, folder)
    steps = [model.log_and_convert] * 4 + [model.convert, model.compact, model.compact, model.delete]
    steps += [model.restore, model.clean, model.lose_a_cache]
    for operation in [model.log_and_convert, *model.rng.choices(steps, k=operations)]:
        operation()
        model.check()
    checked = rb.verify(store.url, **model.options)
    assert (checked["problems"], checked["warnings"]) == ([], [])
    listed = rb.history(store.url, **model.options)["versions"]
    assert {each["version"]: each["steps"] for each in listed} == {
        version: len(content.steps) for version, content in model.versions.items() if version
    }


@pytest.mark.parametrize(
    "seed", [*range(8), *(pytest.param(n, marks=pytest.mark.faults) for n in range(8, 100))]
)
def test_on_disk(seed, stores, tmp_path, monkeypatch):
    play(seed, stores("local"), tmp_path / "logs", monkeypatch, 25)


@pytest.mark.parametrize(("kind", "seed"), [("s3", 101), ("gcs", 103), ("azure", 104)])
def test_in_a_cloud(kind, seed, stores, tmp_path, monkeypatch):
    model = Model(seed, stores(kind), tmp_path / "logs")
    names = "log_and_convert log_and_convert compact delete log_and_convert restore convert clean"
    for name in names.split():
        getattr(model, name)()
        model.check()
