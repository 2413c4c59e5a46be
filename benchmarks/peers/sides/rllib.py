"""RLlib's own recorder and reader. The recorder is handed finished episodes in place of sampling them."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import msgpack
import msgpack_numpy
import numpy as np
import ray
from ray.data import ExecutionResources
from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.env.single_agent_env_runner import SingleAgentEnvRunner
from ray.rllib.env.single_agent_episode import SingleAgentEpisode
from ray.rllib.offline.offline_data import OfflineData
from ray.rllib.offline.offline_env_runner import OfflineSingleAgentEnvRunner
from ray.rllib.offline.offline_prelearner import OfflinePreLearner
from ray.rllib.utils.compression import unpack_if_needed

from benchmarks.peers.checks import VALUES, check_rows, episode_rows
from benchmarks.peers.meter import Meter
from benchmarks.peers.parquet_rows import parquet_files
from benchmarks.peers.tasks import Rows, Source, load
from benchmarks.peers.workloads import BATCH_ROWS, count, sources

Samples = list[list[SingleAgentEpisode]]
PACKED_COLUMNS = ["obs", "new_obs"]
SAMPLE_STEPS = 1000


# Starting with the import makes it part of the start-up. Ray ends its processes when this one exits.
ray.init(
    address="local",
    num_cpus=2,
    object_store_memory=2 << 30,
    include_dashboard=False,
    _node_ip_address="127.0.0.1",
    # Otherwise it ends idle workers, and pays for new ones in the timed job.
    _system_config={"kill_idle_workers_interval_ms": 0},
)
_CONTEXT = ray.data.DataContext.get_current()
_CONTEXT.enable_progress_bars = False
_CONTEXT.read_op_min_num_blocks = 1  # By default it cuts every write into 200 blocks.
_CONTEXT.use_datasource_v2 = False  # That starts eight processes for every read.
_CONTEXT.execution_options.preserve_order = True  # Its rows have no step number, only their order.


def _samples(source: Source) -> Samples:
    ids = iter(source.ids())
    return [
        [
            SingleAgentEpisode(
                next(ids),
                observations=list(episode.observations.copy()),
                actions=list(episode.actions.copy()),
                rewards=episode.rewards.tolist(),
                terminated=bool(episode.terminated[0]),
                truncated=bool(episode.truncated[0]),
                len_lookback_buffer=0,
            )
            for episode in part
        ]
        for part in source.batches(SAMPLE_STEPS)
    ]


def _write(task: str, form: str, samples: Samples, output: Path, codec: str = "snappy") -> int:
    """`form` is `rows`, `packed` (rows with compressed observations) or `episodes`."""
    # Large, for speed. It also exceeds any one sample, of which the recorder would otherwise drop a part.
    file_rows = 5_000 if task == "pong" else 50_000
    config = AlgorithmConfig().offline_data(
        output=str(output),
        output_write_episodes=form == "episodes",
        output_compress_columns=PACKED_COLUMNS if form == "packed" else [],
        output_max_rows_per_file=file_rows,
        output_write_remaining_data=True,
        output_write_method_kwargs={"min_rows_per_file": file_rows, "compression": codec},
    )

    def without_an_environment(runner: SingleAgentEnvRunner, **_: Any) -> None:
        metrics = SimpleNamespace(log_value=lambda **_: None)
        vars(runner).update(config=config, env=task, worker_index=0, metrics=metrics)

    remaining = iter(samples)
    with mock.patch.multiple(
        SingleAgentEnvRunner, __init__=without_an_environment, sample=lambda *_, **__: next(remaining)
    ):
        recorder = OfflineSingleAgentEnvRunner(config=config)
        steps = sum(len(episode) for _ in samples for episode in recorder.sample())
        recorder.stop()
    return steps


def _open(folder: Path | str, batch_size: int) -> tuple[AlgorithmConfig, Iterator[Rows]]:
    # The recorder leaves a limit of one core behind, at which reading stalls.
    _CONTEXT.execution_options.resource_limits = ExecutionResources.for_limits()
    config = AlgorithmConfig().offline_data(input_=list(map(str, parquet_files(Path(folder)))))
    return config, OfflineData(config).data.iter_batches(batch_size=batch_size)


def _read(form: str, folder: Path | str) -> Iterator[Rows]:
    """The least that gives numpy arrays."""
    for batch in _open(folder, 8 if form == "episodes" else BATCH_ROWS)[1]:
        if form == "episodes":
            states = (msgpack.unpackb(item, object_hook=msgpack_numpy.decode) for item in batch["item"])
            yield from map(_rows_of, map(SingleAgentEpisode.from_state, states))
        else:
            packed = PACKED_COLUMNS if form == "packed" else []
            unpacked = {name: np.stack(list(map(unpack_if_needed, batch[name]))) for name in packed}
            yield {name: batch[name] for name in VALUES} | unpacked


def _rows_of(episode: SingleAgentEpisode) -> Rows:
    last = np.arange(len(episode)) == len(episode) - 1
    return episode_rows(
        np.array(episode.get_observations()),
        actions=np.array(episode.get_actions()),
        rewards=np.array(episode.get_rewards()),
        terminateds=last & episode.is_terminated,
        truncateds=last & episode.is_truncated,
    )


def make_files(_: Meter, task: str, folders: dict[str, int], form: str) -> None:
    for folder, steps in folders.items():
        _write(task, form, _samples(load(task, steps)), Path(folder))


def write(meter: Meter, task: str, steps: int, form: str) -> None:
    small, large = sources(task, steps)

    def check(each: str, output: Path) -> None:
        check_rows(_read(each, output), large)

    inputs = _samples(small), _samples(large)
    for name, each in {"rllib": form, "rllib/episodes": "episodes"}.items():
        meter.measure(name, partial(_write, task, each), inputs, partial(check, each), pipeline=True)


def weigh(meter: Meter, task: str, steps: int) -> None:
    source = load(task, steps)
    for form in ("rows", "packed", "episodes"):
        for codec in ("snappy", "zstd"):
            _write(task, form, _samples(source), output := meter.new_path(), codec)
            check_rows(_read(form, output), source)
            meter.weigh(f"rllib/{form}, {codec}", output, source.steps)


def _measure_read(meter: Meter, name: str, form: str, folders: list[str], source: Source) -> None:
    kept: list[Rows] = []

    def job(folder: str, _: Path) -> int:
        kept[:] = _read(form, folder)
        return count(kept)

    meter.measure(name, job, tuple(folders), lambda _: check_rows(kept, source), pipeline=True)


def read(meter: Meter, task: str, steps: int, folders: list[str], form: str) -> None:
    _measure_read(meter, "rllib", form, folders, load(task, steps))


def packed(meter: Meter, task: str, steps: int, folders: list[str]) -> None:
    source, kept = load(task, steps), []

    def job(folder: str, _: Path) -> int:
        config, batches = _open(folder, BATCH_ROWS)
        # The pre-learner's decoding alone, without its module and connectors.
        decode = partial(OfflinePreLearner._map_to_episodes, SimpleNamespace(config=config))
        kept[:] = [step for batch in batches for step in decode(batch)["episodes"]]
        return len(kept)

    def check(_: Path) -> None:
        steps = [_rows_of(step) for step in kept]
        kept.clear()
        check_rows([{name: np.concatenate([step[name] for step in steps]) for name in VALUES}], source)

    meter.measure("rllib", job, tuple(folders), check, pipeline=True)
    _measure_read(meter, "rllib/unpacking only", "packed", folders, source)
