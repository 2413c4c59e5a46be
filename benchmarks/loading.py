"""Random access beside numpy, TorchRL and Lance, and a loader's memory. Usage: python -m benchmarks.loading

The peers are imported from .tools/loaders. Rates are by CPU time: the best of five rounds, taken in turns.
"""

import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa

import rollbeam as rb

PEERS = Path(__file__).resolve().parents[1] / ".tools" / "loaders"
COLUMNS = ["obs", "actions", "rewards", "new_obs", "terminateds"]
BATCH, WINDOW, WINDOWS, LENGTH = 256, 8, 32, 1000


def rates(calls, seconds=0.5):
    """Calls a second, by name."""
    best = dict.fromkeys(calls, 0.0)
    for _ in range(5):
        for name, call in calls.items():
            started, count = time.process_time(), 0
            while (spent := time.process_time() - started) < seconds:
                for _ in range(10):
                    call()
                count += 10
            best[name] = max(best[name], count / spent)
    return best


def vectors(path, rows):
    """Rows of HalfCheetah's shapes, as D4RL has them."""
    rng = np.random.default_rng(0)

    def episodes():
        for _ in range(rows // (100 * LENGTH)):
            yield rb.Episodes.from_arrays(
                obs=rng.random((100 * (LENGTH + 1), 17), np.float32),
                actions=rng.random((100 * LENGTH, 6), np.float32),
                rewards=rng.random(100 * LENGTH),
                lengths=[LENGTH] * 100,
                terminated=False,
                truncated=True,
            )

    rb.write(episodes(), path)
    return rb.open_dataset(path)


def batches(folder):
    import torch
    from tensordict import TensorDict
    from torchrl.data import LazyMemmapStorage, ReplayBuffer

    dataset, rng = vectors(folder / "vectors", 1_000_000), np.random.default_rng(0)
    arrays, started = next(dataset.transitions(dataset.num_steps, columns=COLUMNS)), time.process_time()
    steps = dataset.steps(columns=COLUMNS)
    for _ in range(10):
        steps.sample(BATCH, rng)
    print(f"Filling the cache takes {time.process_time() - started:.2f} s.")
    buffer = ReplayBuffer(
        storage=LazyMemmapStorage(len(steps), scratch_dir=folder / "torchrl"), batch_size=BATCH
    )
    buffer.extend(TensorDict({name: torch.from_numpy(each) for name, each in arrays.items()}, [len(steps)]))
    picked = rng.integers(len(steps), size=BATCH)
    assert all(np.array_equal(steps[picked][name], arrays[name][picked]) for name in COLUMNS)

    def in_memory():
        rows = rng.integers(len(steps), size=BATCH)
        return {name: each.take(rows, axis=0) for name, each in arrays.items()}

    looking_ahead = dataset.steps(columns=COLUMNS, n_step=3, gamma=0.99)
    calls = {"numpy": in_memory, "Rollbeam": lambda: steps.sample(BATCH, rng), "TorchRL": buffer.sample}
    for name, rate in rates(calls | {"Rollbeam, 3-step": lambda: looking_ahead.sample(BATCH, rng)}).items():
        print(f"Batches of {BATCH} vector rows, {name}: {rate:,.0f} a second")


def pong():
    import ale_py
    import gymnasium as gym

    gym.register_envs(ale_py)
    env = gym.wrappers.AtariPreprocessing(gym.make("ALE/Pong-v5", frameskip=1))
    return gym.wrappers.FrameStackObservation(env, 4)


def size(folder):
    return sum(each.stat().st_size for each in folder.rglob("*") if each.is_file())


def windows(folder):
    import lance

    rb.record(pong, folder / "pong", episodes=8, seed=0, workers=1)
    dataset, rng, names = (
        rb.open_dataset(folder / "pong"),
        np.random.default_rng(0),
        ["obs", "actions", "rewards"],
    )
    arrays = next(dataset.transitions(dataset.num_steps, columns=names))
    stacks, rows = arrays["obs"], dataset.num_steps
    cells = pa.array([each.tobytes() for each in stacks], pa.binary())
    field = pa.field("obs", cells.type, metadata={"lance-encoding:compression": "zstd"})
    table = pa.table({"actions": arrays["actions"], "rewards": arrays["rewards"]}).add_column(0, field, cells)
    theirs = lance.write_dataset(table, folder / "lance")
    steps = dataset.steps(columns=names, window=WINDOW, cache_size=0)

    def from_lance(starts):
        found = theirs.take((starts[:, None] + np.arange(WINDOW)).reshape(-1))
        obs = found["obs"].combine_chunks()
        return np.frombuffer(obs.buffers()[2], np.uint8, len(obs) * stacks[0].size).reshape(
            -1, WINDOW, *stacks.shape[1:]
        )

    assert np.array_equal(from_lance(np.array([5, 300])), steps[[5, 300]]["obs"])
    calls = {
        "Rollbeam": lambda: steps[rng.integers(rows - WINDOW, size=WINDOWS)],
        "Lance": lambda: from_lance(rng.integers(rows - WINDOW, size=WINDOWS)),
    }
    sizes = {"Rollbeam": size(folder / "pong" / "data"), "Lance": size(folder / "lance")}
    for name, rate in rates(calls).items():
        print(
            f"Pong windows of {WINDOW}, {name}: {rate * WINDOWS:,.0f} a second, {sizes[name] / rows:.0f} "
            "bytes a row"
        )


def peak(path, job):
    """Prints the most memory that is not the page cache, and the most in all, while `job` reads."""
    dataset, rng, most = rb.open_dataset(path), np.random.default_rng(0), [0, 0]
    if job == "steps":
        steps = dataset.steps(columns=COLUMNS)
        found = (steps.sample(BATCH, rng) for _ in range(5000))
    else:
        found = dataset.transitions(BATCH, columns=COLUMNS, shuffle=True, seed=0)
    for number, _ in enumerate(found):
        if not number % 50:
            status = Path("/proc/self/status").read_text()
            now = (int(re.search(rf"{name}:\s+(\d+)", status)[1]) for name in ("RssAnon", "VmHWM"))
            most = list(map(max, most, now))
    print(
        f"{job}, {dataset.num_steps:,} rows: {most[0] / 1000:.0f} MB of its own, {most[1] / 1000:.0f} MB "
        "with mapped files"
    )


def memory(folder):
    for rows in (1_000_000, 10_000_000):
        vectors(folder / f"{rows}", rows)
        for job in ("steps", "transitions"):
            subprocess.run(
                [sys.executable, "-m", "benchmarks.loading", "peak", folder / f"{rows}", job], check=True
            )


if __name__ == "__main__":
    sys.path.append(str(PEERS))
    if sys.argv[1:2] == ["peak"]:
        peak(*sys.argv[2:])
    else:
        for part in sys.argv[1:] or ("batches", "windows", "memory"):
            with tempfile.TemporaryDirectory() as scratch:
                globals()[part](Path(scratch))
