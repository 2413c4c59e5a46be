"""The parts that time whole commands: workers, growth and start-up."""

import functools
import json
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow.compute as pc
import pyarrow.parquet as pq

from benchmarks.peers.checks import check_close, check_equal
from benchmarks.peers.harness import Contender, Found, Harness, time_command
from benchmarks.peers.meter import Sample
from benchmarks.peers.parquet_rows import digest, parquet_files, row_groups
from benchmarks.peers.tasks import ENVS, SEED

ROLLBEAM = (sys.executable, "-m", "rollbeam")
GROWING = ("record", "convert", "evaluate", "train", "inspect", "verify", "clean")
STARTING = ("help", "inspect", "readme")
# The full size and the quick one.
_MINUTE_STEPS = (750_000, 16_000)
_GROWTH_STEPS = (1_000_000, 5_000)
_TRAINING_STEPS = (10_000, 1_000)
_LEFTOVER_FILES = (500, 10)
_STARTUP_REPEATS = 3  # Times the usual number, as these are short.


def _rollbeam(*arguments: object) -> tuple[Sample, dict[str, Any]]:
    sample, printed = time_command(*ROLLBEAM, *arguments, "--json")
    return sample, json.loads(printed)


def _record(task: str, steps: int, output: Path, *options: object) -> tuple[Sample, dict[str, Any]]:
    return _rollbeam("record", ENVS[task], output, "--steps", steps, "--seed", SEED, *options)


def _stored_steps(dataset: Path) -> int:
    return sum(pq.read_metadata(path).num_rows for path in parquet_files(dataset))


def _contender(harness: Harness, case: str, name: str, run: Callable[[Path], Sample]) -> Contender:
    def in_new_folder() -> Found:
        with tempfile.TemporaryDirectory(dir=harness.scratch) as folder:
            return {case: {f"rollbeam/{name}": run(Path(folder, "output"))}}

    return Contender("rollbeam", (case,), in_new_folder)


def workers(harness: Harness, _: Sequence[str]) -> None:
    digests = []

    def run(count: int, output: Path) -> Sample:
        sample, result = _record("halfcheetah", _MINUTE_STEPS[harness.quick], output, "--workers", count)
        check_equal("rows stored", _stored_steps(output), result["steps"])
        digests.append(digest(output, "halfcheetah"))
        check_equal("the digest of the rows", digests[-1], digests[0])
        return sample | {"rows": result["steps"]}

    counts = {"one": 1, "two": 2}
    harness.compare(
        "workers", [_contender(harness, "record", name, partial(run, counts[name])) for name in counts]
    )


@functools.cache
def _recording(scratch: Path, steps: int) -> Path:
    _record("cartpole", steps, dataset := scratch / f"recording-{steps}")
    return dataset


@functools.cache
def _totals(dataset: Path) -> dict[str, float]:
    totals = {"steps": 0, "episodes": 0, "reward_sum": 0.0}
    for group in row_groups(dataset, ["t", "rewards"]):
        totals["steps"] += len(group)
        totals["episodes"] += pc.sum(pc.equal(group["t"], 0)).as_py()
        totals["reward_sum"] += pc.sum(group["rewards"]).as_py()
    return totals


@functools.cache
def _plain_table(dataset: Path) -> Path:
    """The same rows with none of our metadata, as another logger would have left them."""
    (folder := dataset.with_name(f"{dataset.name}-table")).mkdir()
    for path in parquet_files(dataset):
        schema = pq.read_schema(path).remove_metadata()
        with pq.ParquetFile(path) as file, pq.ParquetWriter(folder / path.name, schema) as writer:
            for batch in file.iter_batches():
                writer.write_batch(batch)
    return folder


class _Growth:
    """A method for each command, which runs it at one scale and checks the outcome against plain pyarrow."""

    def __init__(self, harness: Harness, scale: int) -> None:
        self._harness, self._scale = harness, scale

    def _size(self, sizes: tuple[int, int]) -> int:
        return self._scale * sizes[self._harness.quick]

    @property
    def _dataset(self) -> Path:
        return _recording(self._harness.scratch, self._size(_GROWTH_STEPS))

    def _with_rows(self, sample: Sample) -> Sample:
        return sample | {"rows": _totals(self._dataset)["steps"]}

    def _check_copy(self, output: Path) -> None:
        check_equal("the digest of the rows", digest(output, "cartpole"), digest(self._dataset, "cartpole"))

    def record(self, output: Path) -> Sample:
        sample, result = _record("cartpole", self._size(_GROWTH_STEPS), output)
        check_close(result, _totals(self._dataset), 0)
        self._check_copy(output)
        return self._with_rows(sample)

    def convert(self, output: Path) -> Sample:
        sample, _ = _rollbeam("convert", _plain_table(self._dataset), output)
        self._check_copy(output)
        return self._with_rows(sample)

    def evaluate(self, _: Path) -> Sample:
        sample, result = _rollbeam("evaluate", self._dataset, "--policy", "random")
        totals, estimates = _totals(self._dataset), result["policies"][0]["estimates"]
        # The policy is the one that logged, so each estimate is the mean return.
        expected = dict.fromkeys(("is", "pdis", "wis", "wpdis"), totals["reward_sum"] / totals["episodes"])
        check_close({name: each["value"] for name, each in estimates.items()}, expected, 1e-6)
        return self._with_rows(sample)

    def train(self, output: Path) -> Sample:
        options = "--steps", self._size(_TRAINING_STEPS), "--seed", SEED, "--checkpoints", output / "run"
        sample, result = _rollbeam("train", ENVS["cartpole"], *options, "--record", output / "data")
        check_equal("rows stored", _stored_steps(output / "data"), result["steps"])
        return sample | {"rows": result["steps"]}

    def inspect(self, _: Path) -> Sample:
        sample, result = _rollbeam("inspect", self._dataset)
        check_close(result, _totals(self._dataset), 0)
        return self._with_rows(sample)

    def verify(self, _: Path) -> Sample:
        sample, result = _rollbeam("verify", self._dataset)
        check_equal("rows verified", result["steps"], _totals(self._dataset)["steps"])
        return self._with_rows(sample)

    def clean(self, output: Path) -> Sample:
        shutil.copytree(self._dataset, output)
        (staging := output / "_staging").mkdir(exist_ok=True)
        for index in range(self._size(_LEFTOVER_FILES)):
            (staging / f"{index:032x}.staged").write_bytes(b"left by a writer that died")
        sample, _ = _rollbeam("clean", output, "--older-than", "0s")
        check_equal("files left in staging", len(list(staging.glob("*"))), 0)
        self._check_copy(output)
        return self._with_rows(sample)


def growth(harness: Harness, commands: Sequence[str]) -> None:
    contenders = [
        _contender(harness, command, f"{scale}x", getattr(_Growth(harness, scale), command))
        for command in commands
        for scale in (1, 10)
    ]
    harness.compare("growth", contenders)


def _erase_pages(path: Path) -> None:
    """Zeroes everything between the opening magic bytes and the footer."""
    length = path.stat().st_size - pq.read_metadata(path).serialized_size - 12
    with path.open("r+b") as file:
        file.seek(4)
        file.write(bytes(length))


def _inspect_without_pages(dataset: Path, copy: Path) -> Sample:
    """`beam_modules` and `needs_pages` are both 0 if it answers from the log and footers alone."""
    sample, result = _rollbeam("inspect", dataset)
    check_close(result, _totals(dataset), 0)
    shutil.copytree(dataset, copy)
    for path in parquet_files(copy):
        _erase_pages(path)
    traced = [sys.executable, "-X", "importtime", *ROLLBEAM[1:], "inspect", copy, "--json"]
    done = subprocess.run(traced, capture_output=True, text=True)
    same = not done.returncode and json.loads(done.stdout) | {"path": result["path"]} == result
    return sample | {"beam_modules": done.stderr.count("apache_beam"), "needs_pages": int(not same)}


def startup(harness: Harness, cases: Sequence[str]) -> None:
    def help_text(_: Path) -> Sample:
        sample, printed = time_command(*ROLLBEAM, "--help")
        check_equal("whether the help names `record`", "record" in printed, True)
        return sample

    def inspect(copy: Path) -> Sample:
        return _inspect_without_pages(_recording(harness.scratch, _GROWTH_STEPS[harness.quick]), copy)

    def bare() -> Found:
        return {"help": {"floor": time_command(sys.executable, "-c", "pass")[0]}}

    def importing_beam() -> Found:
        sample, _ = time_command(sys.executable, "-c", "import apache_beam")
        return {"readme": {"floor/importing Beam": sample}}

    def readme_record(output: Path) -> Sample:
        sample, result = _rollbeam("record", ENVS["cartpole"], output, "--episodes", 1000, "--seed", SEED)
        check_close(result, _totals(output), 0)
        return sample

    def readme_evaluate(output: Path) -> Sample:
        readme_record(output)
        (policy := output.with_name("candidate.json")).write_text('{"probs": [0.45, 0.55]}')
        options = "--policy", policy, "--gamma", 0.99, "--report", (page := output.with_name("report.html"))
        sample, result = _rollbeam("evaluate", output, *options)
        check_equal("steps evaluated", result["steps"], _totals(output)["steps"])
        check_equal("whether the report names the policy", "candidate" in page.read_text(), True)
        return sample

    if "help" in cases:
        contenders = [_contender(harness, "help", "--help", help_text), Contender("floor", ("help",), bare)]
        harness.compare("startup", contenders, _STARTUP_REPEATS * harness.repeats)
    if "readme" in cases:
        contenders = [
            _contender(harness, "readme", "record", readme_record),
            _contender(harness, "readme", "evaluate", readme_evaluate),
            Contender("floor", ("readme",), importing_beam),
        ]
        harness.compare("startup", contenders, _STARTUP_REPEATS * harness.repeats)
    if "inspect" in cases:
        harness.compare("startup", [_contender(harness, "inspect", "inspect", inspect)])
