"""Playing episodes in a pipeline."""

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import apache_beam as beam

from rollbeam.acting.rollout import RolloutWorker
from rollbeam.acting.work import RolloutOptions, RolloutPlan, plan_rollout
from rollbeam.episodes.batch import Episodes
from rollbeam.episodes.gather import gathered
from rollbeam.io.storage import PathLike, StorageOptions
from rollbeam.pipelines.executors.beam import Begin, Spread


class _PlayFn(beam.DoFn):
    _worker: RolloutWorker | None = None

    def process(self, item: Any) -> Iterator[Episodes]:
        plan, index = item
        self._worker = self._worker or RolloutWorker(plan)
        yield from gathered(self._worker.play(index), cut=True)


def _work_items(options: RolloutOptions) -> Iterator[tuple[RolloutPlan, int]]:
    plan = plan_rollout(options)
    return ((plan, index) for index in range(plan.item_count))


class Rollout(beam.PTransform):
    """Plays a policy in a Gymnasium environment.

    Input: the pipeline. Output: `Episodes` holding whole episodes; only one larger than a batch (8 MB)
    comes as consecutive pieces.

    With the same arguments and seed, running again gives the same rows and ids on any runner and any number
    of workers.

    The arguments are those of `rollbeam.record`. Without a seed, a fresh one is drawn and kept in the `seed`
    attribute.
    """

    _yaml_requires_inputs = False  # How Beam YAML tells a source.

    def __init__(
        self,
        env: str | Callable[..., Any],
        policy: PathLike | Callable[..., Any] = "random",
        *,
        episodes: int | None = None,
        steps: int | None = None,
        seed: int | None = None,
        num_envs: int | None = None,
        env_kwargs: Mapping[str, Any] | None = None,
        deterministic: bool = False,
        infos: bool = False,
        storage_options: StorageOptions = None,
    ) -> None:
        super().__init__()
        self._options = RolloutOptions.from_arguments(locals())
        self.seed = self._options.seed
        self.with_input_types(beam.pvalue.PBegin).with_output_types(Episodes)

    def expand(self, begin: beam.pvalue.PBegin) -> beam.PCollection:
        return (
            begin
            | "Plan" >> Begin(functools.partial(_work_items, self._options))
            | Spread()
            | "Play" >> beam.ParDo(_PlayFn())
        )
