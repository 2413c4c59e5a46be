"""Exports that are built as shards, with a format that writes down all that it is told."""

import json
import os

import numpy as np
import pytest

import rollbeam as rb
from rollbeam.errors import RollbeamError
from rollbeam.io.dataset.log import CommitLog
from rollbeam.io.dataset.options import WriteOptions
from rollbeam.io.export.build import ExportBuilder
from rollbeam.io.export.publish import ExportTarget
from rollbeam.io.export.writer import ExportOptions, ShardedWriter
from rollbeam.io.formats.tables.reader import JsonLinesTable
from tests.io.export.test_publishing import failing_once, run_transform
from tests.support.datasets import episodes, location, write


class Ledger(ShardedWriter):
    @classmethod
    def survey(cls, options, contents, scan):
        return sum(float(batch.rewards.sum()) for batch in scan(["rewards"]))

    def write(self, batch):
        self.warn("Every shard says this.")
        for eps_id, t, obs in zip(np.repeat(batch.ids, batch.lengths), batch.t, batch.obs, strict=True):
            line = json.dumps([eps_id, int(t), obs.tolist()]) + "\n"
            self.open(f"rows/{self.contents.shard.index:03d}").write(line.encode())

    def finish(self):
        return vars(self.contents.shard) | {"shared": self.contents.shared}

    def combine(self, receipts):
        self.open("meta/shards.json").write(json.dumps(receipts).encode())
        return {"shards": self.contents.shard.shards}


@pytest.fixture(autouse=True)
def ledger(monkeypatch):
    monkeypatch.setattr(JsonLinesTable, "writer", Ledger)


def check(folder, lengths, limit):
    """The export holds the episodes of `lengths`, once and whole, and each shard knew its place."""
    shards, seen = json.loads((folder / "meta/shards.json").read_text()), []
    assert sorted(os.listdir(folder)) == ["_export.json", "meta", "rows"]
    assert len(os.listdir(folder / "rows")) == len(shards)
    for index, shard in enumerate(shards):
        rows = [json.loads(line) for line in (folder / f"rows/{index:03d}").read_text().splitlines()]
        numbers = [int(eps_id[1:]) for eps_id, t, _ in rows if t == 0]
        assert rows == [[f"e{n}", t, [n, t]] for n in numbers for t in range(lengths[n])]
        assert len(rows) <= limit or len(numbers) == 1
        assert shard == {
            "index": index,
            "shards": len(shards),
            "first_episode": len(seen),
            "first_step": sum(lengths[n] for n in seen),
            "episodes": len(numbers),
            "steps": len(rows),
            "shared": sum(t for length in lengths for t in range(length)),
        }
        seen += numbers
    assert sorted(seen) == list(range(len(lengths)))
    return seen


@pytest.mark.parametrize("seed", range(8))
def test_shards_hold_each_whole_episode_once_wherever_its_pieces_lie(tmp_path, seed):
    rng = np.random.default_rng(seed)
    lengths, limit = rng.integers(1, 12, 14).tolist(), int(rng.integers(1, 30))
    batch = episodes([*lengths, 3])
    cuts = [0, *sorted(rng.choice(np.arange(1, batch.num_steps - 1), 9, replace=False)), batch.num_steps - 1]
    pieces = [batch.slice_rows(*cuts[at : at + 2]) for at in rng.permutation(10)]
    rb.write(pieces, tmp_path / "source", max_rows_per_file=int(rng.integers(5, 60)))
    summary = rb.convert(tmp_path / "source", tmp_path / "out", to="jsonl", max_rows_per_file=limit)
    check(tmp_path / "out", lengths, limit)
    assert (summary["episodes"], summary["steps"], summary["left_out"]) == (14, sum(lengths), 1)
    assert summary["files"] == summary["shards"] + 1 and len(summary["warnings"]) == 2


def test_one_file_is_split_by_size_and_keeps_its_order(tmp_path):
    write(tmp_path / "source", [episodes([10] * 100)])
    summary = rb.convert(tmp_path / "source", tmp_path / "out", to="jsonl", max_file_size="10KB")
    # A step has 32 bytes of values, so 312 fit at most. Offsets and ids take a little more.
    assert summary["shards"] in (4, 5) and check(tmp_path / "out", [10] * 100, 312) == list(range(100))


@pytest.mark.parametrize("runner", ["FnApiRunner", "BundleBasedDirectRunner"])
def test_beam_builds_shards(tmp_path, runner):
    batch = episodes([5, 4, 3])
    pieces = [batch.slice_rows(7, 12), batch.slice_rows(0, 7)]
    assert run_transform(runner, pieces, tmp_path, format="jsonl", max_rows_per_file=5)["shards"] == 3
    check(tmp_path / "out-v0", [5, 4, 3], 5)


def planned(tmp_path, name):
    write(source := location(tmp_path / name), [episodes([2, 2, 2])])
    options = ExportOptions("jsonl", location(tmp_path / "out"), WriteOptions.create(max_rows_per_file=2))
    builder = ExportBuilder.of(options)
    return builder, builder.plan(source, CommitLog(source).state)


def test_every_step_may_run_twice(tmp_path):
    builder, tasks = planned(tmp_path, "source")
    receipts = [builder.write(task) for task in [*tasks, *reversed(tasks)]]
    built = [builder.combine(receipts, lambda *_: {}) for _ in range(2)][-1]
    builder.write(tasks[1])
    for _ in range(2):
        ExportTarget(builder.options).publish_and_clear(built)
    check(tmp_path / "out", [2, 2, 2], 2)


def test_shards_that_are_missing_or_of_another_plan_are_not_combined(tmp_path):
    (builder, tasks), (_, others) = planned(tmp_path, "source"), planned(tmp_path, "other")
    for chosen in (tasks[:2], tasks[1:], [*tasks[:2], others[2]]):
        with pytest.raises(RollbeamError, match="nothing was exported"):
            builder.combine(map(builder.write, chosen), lambda *_: {})


@pytest.mark.parametrize(("method", "at"), [("upload", 2), ("upload", 4), ("move_to", 2)])
def test_a_failure_leaves_no_shard_or_all(cli, tmp_path, monkeypatch, method, at):
    write(tmp_path / "source", [episodes([2, 2, 2])])
    arguments = ["convert", tmp_path / "source", tmp_path / "out", "--to", "jsonl", "--max-rows-per-file", 2]
    failing_once(monkeypatch, method, at)
    assert cli(*arguments).status == 1
    assert len(list(tmp_path.glob("out/rows/*"))) == 3 or not (tmp_path / "out").exists()
    assert cli(*arguments).status == 0
    check(tmp_path / "out", [2, 2, 2], 2)


def test_every_store_takes_shards(cli, store, tmp_path):
    write(tmp_path / "source", [episodes([2, 2])])
    options = ["--to", "jsonl", "--max-rows-per-file", 2, *store.arguments]
    assert cli("convert", tmp_path / "source", f"{store.url}/out", *options).status == 0
    folder = store.location("out")
    names = [entry.location.url.removeprefix(f"{folder}/") for entry in folder.files()]
    assert names == ["_export.json", "meta/shards.json", "rows/000", "rows/001"]
