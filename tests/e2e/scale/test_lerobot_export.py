"""Exports to LeRobot of few and of many episodes. It prints their times, and checks their memory."""

import json
import subprocess
import sys
import time

import numpy as np
import pytest

import rollbeam as rb
from tests.e2e.scale.test_large_sources import MEASURED
from tests.support.cli import command, environment

pytestmark = pytest.mark.scale
LENGTH, BLOCK = 50, 2000


def block(seed):
    rng = np.random.default_rng(seed)
    return rb.Episodes.from_arrays(
        obs=rng.random((BLOCK * (LENGTH + 1), 8), np.float32),
        actions=rng.random((BLOCK * LENGTH, 2), np.float32),
        rewards=rng.random(BLOCK * LENGTH),
        terminated=True,
        lengths=[LENGTH] * BLOCK,
    )


def test_memory_does_not_grow_with_the_episodes(tmp_path):
    peaks = []
    for episodes, workers in ((20_000, 1), (160_000, 1), (160_000, 2)):
        if not (dataset := tmp_path / str(episodes)).exists():
            rb.write(map(block, range(episodes // BLOCK)), dataset)
        options = ["--to", "lerobot", "--fps", 10, "--max-file-size", "64MB", "--workers", workers, "--json"]
        export, started = command("convert", dataset, f"{dataset}-{workers}", *options), time.monotonic()
        output = subprocess.check_output([sys.executable, "-c", MEASURED, *export], env=environment())
        summary, peak = output.rstrip().rsplit(b"\n", 1)
        assert json.loads(summary)["episodes"] == episodes
        peaks.append(int(peak) // 1024)
        print(
            f"{episodes:,} episodes, {workers} worker(s): {time.monotonic() - started:.1f} s, {peaks[-1]} MB"
        )
    assert max(peaks) < 1.25 * peaks[0]
