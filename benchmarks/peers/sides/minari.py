"""Minari, never with its lossy JPEG frames."""

import os
from collections.abc import Iterator
from pathlib import Path

import minari
from minari.data_collector import EpisodeBuffer

from benchmarks.peers.checks import check_rows, episode_rows
from benchmarks.peers.meter import Meter
from benchmarks.peers.tasks import FACTORIES, Rows, Source, load, spaces
from benchmarks.peers.workloads import count_passes, loop, sources

DATASET = "benchmark-v0"


def _use(root: Path | str) -> None:
    os.environ["MINARI_DATASETS_PATH"] = str(root)


def _buffers(source: Source) -> list[EpisodeBuffer]:
    buffers = []
    for index, episode in enumerate(source):
        rows = episode.rows()
        buffers.append(
            EpisodeBuffer(
                id=index,
                observations=episode.observations.copy(),
                actions=rows["actions"],
                rewards=rows["rewards"],
                terminations=rows["terminateds"],
                truncations=rows["truncateds"],
                infos={},
            )
        )
    return buffers


def _write(task: str, storage: str, buffers: list[EpisodeBuffer], output: Path) -> int:
    _use(output)
    observation_space, action_space = spaces(task)
    return minari.create_dataset_from_buffers(
        DATASET,
        buffers,
        observation_space=observation_space,
        action_space=action_space,
        data_format=storage,
        jpeg_encoding=False,
    ).total_steps


def _read(root: Path | str) -> Iterator[Rows]:
    _use(root)
    for episode in minari.load_dataset(DATASET).iterate_episodes():
        yield episode_rows(
            episode.observations,
            actions=episode.actions,
            rewards=episode.rewards,
            terminateds=episode.terminations,
            truncateds=episode.truncations,
        )


def make_files(_: Meter, task: str, folders: dict[str, int], storage: str) -> None:
    for folder, steps in folders.items():
        _write(task, storage, _buffers(load(task, steps)), Path(folder))


def write(meter: Meter, task: str, steps: int, storage: str) -> None:
    small, large = sources(task, steps)
    meter.measure(
        f"minari/{storage}",
        lambda buffers, output: _write(task, storage, buffers, output),
        (_buffers(small), _buffers(large)),
        lambda output: check_rows(_read(output), large),
    )


def weigh(meter: Meter, task: str, steps: int) -> None:
    source = load(task, steps)
    for storage in ("hdf5", "arrow", "parquet"):
        _write(task, storage, _buffers(source), output := meter.new_path())
        check_rows(_read(output), source)
        meter.weigh(f"minari/{storage}", output, source.steps)


def read(meter: Meter, task: str, steps: int, folders: list[str], storage: str) -> None:
    meter.measure(
        f"minari/{storage}",
        lambda folder, _: count_passes(lambda: _read(folder)),
        tuple(folders),
        lambda _: check_rows(_read(folders[1]), load(task, steps)),
    )


def live(meter: Meter, task: str, steps: int, storage: str) -> None:
    source = load(task, steps)
    with meter.starting():
        env = FACTORIES[task]()

    def job(episodes: int, output: Path) -> int:
        _use(output)
        collector = minari.DataCollector(env, data_format=storage, jpeg_encoding=False)
        played = loop(collector, episodes, options={"minari_autoseed": False})
        collector.create_dataset(DATASET)
        return played

    meter.measure(
        f"minari/{storage}", job, (1, len(source)), lambda output: check_rows(_read(output), source)
    )
