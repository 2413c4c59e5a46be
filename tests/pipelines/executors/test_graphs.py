"""What can be told from the graphs, with no cluster."""

import pickle
import random

import apache_beam as beam
import pytest
from apache_beam.runners.dask.dask_runner import DaskRunner

import rollbeam as rb
from rollbeam.errors import RollbeamError, UsageError, as_keyword
from rollbeam.io.dataset.log import CommitLog
from rollbeam.io.dataset.options import WriteOptions
from rollbeam.io.dataset.transaction import Committer
from rollbeam.io.dataset.writer import StagingWriter
from rollbeam.io.sources.contract import Task
from rollbeam.io.sources.planning import Work
from rollbeam.io.storage.location import Location
from rollbeam.pipelines.executors.beam import Spread, _Steps
from rollbeam.pipelines.job import Mapper, Monitor, Phase, State
from rollbeam.pipelines.reading import work_digest
from tests.support.cli import stored_rows
from tests.support.datasets import episodes


class Submitted(Exception):
    pass


class NoCluster(DaskRunner):
    def run_pipeline(self, pipeline, options):
        raise Submitted


def played():
    return beam.Pipeline(runner=NoCluster(), argv=["--dask_npartitions=2"]) | rb.Rollout(
        "CartPole-v1", episodes=1
    )


def written(episodes, path):
    return episodes | rb.ToTransitions() | rb.WriteTransitions(path)


def test_a_branch_that_dask_would_skip_is_refused_until_it_is_joined(tmp_path):
    episodes = played()
    summary, result = written(episodes, tmp_path), episodes | rb.Evaluate("random")
    with pytest.raises(UsageError, match=r"^WriteTransitions/Commit: .* would skip this step"):
        episodes.pipeline.run()
    (summary, result) | beam.Flatten()
    with pytest.raises(Submitted):
        episodes.pipeline.run()


def test_tagged_outputs_are_refused(tmp_path):
    tagged = played() | beam.Map(lambda batch: batch).with_outputs("bad", main="good")
    with pytest.raises(UsageError, match="every tagged output"):
        written(tagged.good, tmp_path).pipeline.run()


def test_grouping_by_window_is_refused():
    windowed = played() | beam.WindowInto(beam.window.FixedWindows(1)) | beam.Map(lambda batch: (0, batch))
    with pytest.raises(UsageError, match="across windows"):
        (windowed | beam.GroupByKey()).pipeline.run()


@pytest.mark.parametrize(
    ("elements", "transform"),
    [
        ([episodes([3])], lambda: rb.Evaluate("random", estimators="all")),
        ([{"obs": 1, "actions": 0}], rb.AssembleEpisodes),
    ],
)
def test_transforms_whose_side_inputs_would_repeat_elements_are_refused(elements, transform):
    p = beam.Pipeline(runner=NoCluster(), argv=[])
    p | beam.Create(elements) | beam.Map(lambda element: element) | transform()
    with pytest.raises(UsageError, match="repeat elements in this side input"):
        p.run()


def test_a_shuffle_through_local_disk_is_refused():
    import dask

    with dask.config.set({"dataframe.shuffle.method": "disk"}), pytest.raises(UsageError, match="one disk"):
        played().pipeline.run()


def test_dask_without_a_cluster_is_refused(cli, tmp_path):
    result = cli("record", "CartPole-v1", tmp_path, "--episodes", 1, "--", "--runner=DaskRunner")
    assert result.status == 2 and "--dask_client_address" in result.err


def test_spread_is_a_shuffle_in_the_portable_graph():
    p = beam.Pipeline(runner="FnApiRunner", argv=[])
    p | beam.Impulse() | beam.FlatMap(list) | Spread()
    steps = p.to_runner_api().components.transforms.values()
    kinds = {step.spec.urn for step in steps if step.unique_name.startswith("Spread/")}
    assert {"beam:transform:reshuffle:v1", "beam:transform:group_by_key:v1"} <= kinds


class Listing(Phase):
    def __init__(self, names="", memo=""):
        self.work = [Work("table", Task((name,), 5, memo=memo)) for name in names]

    def plan(self, state):
        return self.work

    def digest(self, items):
        return work_digest(items)

    def worker(self, monitor):
        return Mapper(repr)

    def amount(self, items):
        return "files", len(items)

    def finish(self, state, receipts):
        state.output = receipts


def test_any_mix_of_two_plans_is_refused():
    def plan(*arguments, **keywords):
        return _Steps(Listing(*arguments, **keywords), as_keyword).plan(pickle.dumps(State()))

    def is_accepted(items):
        steps = _Steps(Listing(), as_keyword)
        worker = steps.worker(Monitor())
        for item in items:
            worker.process(item)
        try:
            steps.finish(steps.merge(worker.finish()))
        except RollbeamError:
            return False
        return True

    whole = plan("bcde")
    assert is_accepted(whole) and not is_accepted(whole[:-1]) and not is_accepted([*whole, whole[-1]])
    rng, first = random.Random(0), plan("bcde")
    for second in (plan("abcd"), plan("bcde", memo="other ids")):
        for _ in range(50):
            mixed = [rng.choice(pair) for pair in zip(first, second, strict=True)]
            assert is_accepted(mixed) == (mixed in (first, second))


@pytest.mark.parametrize("redone", [(), (0,), (0, 1)])
@pytest.mark.parametrize("at_once", [False, True])
def test_a_run_commits_once_whichever_files_are_made_again(tmp_path, redone, at_once):
    root = Location.of(tmp_path)

    def staged(part):
        writer = StagingWriter(root, WriteOptions(), None)
        writer.write(episodes([3, 2], "ab"[part]))
        return writer.finish()

    def commit(log, receipts):
        outcome = Committer(log, {}).commit(receipts, "run/1")
        return outcome.totals, outcome.files, outcome.dropped

    receipts, early = [staged(0), staged(1)], CommitLog(root)
    first = commit(CommitLog(root), receipts)
    again = [staged(part) if part in redone else receipts[part] for part in (0, 1)]
    assert commit(early if at_once else CommitLog(root), again) == first
    assert len(stored_rows(tmp_path)) == first[0].steps == 10
    assert not list((tmp_path / "_staging").iterdir())
