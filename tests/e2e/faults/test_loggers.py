"""Seeded loggers against scheduled runs that are killed and overlap."""

import collections
import contextlib
import random

import pytest

import rollbeam as rb
from rollbeam.errors import DataError, UsageError
from rollbeam.io.sources import discovery
from rollbeam.io.storage.local import LocalStore
from tests.e2e.faults.logger import KEYS, Loggers
from tests.support.cli import data_files, stored_rows

SCHEDULES, IN_CI = 1000, 28
OPERATIONS = ("read_bytes", "open", "files", "write_bytes", "create", "upload", "move", "delete")


class Killed(BaseException):
    pass


class Schedule:
    """Runs `convert`. At one storage call it kills it, starts another run, or lets the loggers act."""

    def __init__(self, rng, folder, kind, monkeypatch):
        self.rng, self.logs, self.data = rng, folder / "logs", folder / "data"
        self.loggers, self.happened = Loggers(rng, self.logs, kind), collections.Counter()
        self.countdown, self.event, self.is_dead, self.is_acting = -1, None, False, False
        # An episode can be judged only if its steps come in order, and have an end that is logged.
        can_judge = len(self.loggers.hosts) == 1 and kind not in ("bandit", "steps without ids")
        self.options = rng.choice(
            [{}, {}, {"idle_timeout": 0}, {"where": "length >= 3"} if can_judge else {}]
        )
        for name in OPERATIONS:
            monkeypatch.setattr(LocalStore, name, self._watched(getattr(LocalStore, name)))

    def _watched(self, method):
        def call(*arguments):
            self.countdown -= 1
            if self.countdown == 0:
                self.happened[self.event] += 1
                {"kill": self._kill, "overlap": self.convert, "logging": self._log_on}[self.event]()
            if self.is_dead:  # A killed process tidies nothing up.
                raise Killed
            return method(*arguments)

        return call

    def _kill(self):
        self.is_dead = True

    def _log_on(self):
        for _ in range(0 if self.is_acting else 3):
            self.loggers.act(lambda: None)

    def convert(self):
        """A run may fail while the logs are in mid-change. No failure may last."""
        try:
            rb.convert(self.logs, self.data, **self.options)
        except (DataError, UsageError):
            self.happened["failed"] += 1

    def run(self):
        self.event = self.rng.choice([None, "kill", "overlap", "logging"])
        self.countdown = self.rng.randint(1, 60) if self.event else -1
        with contextlib.suppress(Killed):
            self.convert()
        self.countdown, self.is_dead = -1, False

    def maybe_run(self):
        if self.rng.random() < 0.3:
            self.run()

    def play(self):
        for _ in range(self.rng.randint(8, 20)):
            self.is_acting = True
            self.loggers.act(self.maybe_run)
            self.is_acting = False
            self.maybe_run()
            if self.rng.random() < 0.08 and (self.data / "data").exists():
                rb.compact(self.data)
        while not self.loggers.steps:
            self.loggers.act(lambda: None)
        self.loggers.stop()


@pytest.mark.parametrize(
    "seed", [pytest.param(seed, marks=[pytest.mark.faults] * (seed >= IN_CI)) for seed in range(SCHEDULES)]
)
def test_the_dataset_equals_the_loggers_own_list(seed, tmp_path, monkeypatch, record_property):
    monkeypatch.setattr(discovery, "SETTLE_SECONDS", 0)
    kind = list(KEYS)[seed % len(KEYS)]
    schedule = Schedule(random.Random(seed), tmp_path, kind, monkeypatch)
    schedule.play()
    rb.convert(schedule.logs, schedule.data, **schedule.options)
    assert rb.convert(schedule.logs, schedule.data, **schedule.options)["steps"] == 0

    steps = schedule.loggers.steps
    if "where" in schedule.options:
        chosen = {step.episode for step in steps if step.done and step.t >= 2}
        steps = [step for step in steps if step.episode in chosen]
    rows = stored_rows(schedule.data).sort_by("obs").to_pylist() if data_files(schedule.data) else []
    found = [(row["obs"], row["t"], row["actions"], row["rewards"]) for row in rows]
    assert found == [(step.serial, step.t, step.serial % 3, step.serial * 0.375) for step in steps]
    pairs = {(row["eps_id"], step.episode) for row, step in zip(rows, steps, strict=True)}
    assert len(pairs) == len(dict(pairs)) == len({step.episode for step in steps})
    following = {(step.episode, step.t - 1): step.serial for step in steps}
    for row, step in zip(rows, steps, strict=True):
        assert row["new_obs"] in (None, following.get((step.episode, step.t)))
        assert kind in ("bandit", "steps without ids") or row["terminateds"] == step.done
        assert bool(row["truncateds"]) <= ("idle_timeout" in schedule.options and not step.done)
    checked, dataset = rb.verify(schedule.data), rb.inspect(schedule.data)
    assert checked["problems"] == checked["gaps"] == [] and dataset["episodes"] == len(pairs)
    struck = any(schedule.happened[event] for event in ("kill", "overlap", "logging"))
    record_property("schedule", (f"logger: {kind}", False, struck))
