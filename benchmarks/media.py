"""Video and JPEG kept in their own bytes: size over the source's, and random frames beside LeRobot's loader.

Usage: python -m benchmarks.media [RLDS FOLDER]. Rates are by CPU time: the best of 15, in three turns.
"""

import json
import logging
import os
import subprocess
import sys
import tempfile
import time
import zlib
from pathlib import Path
from unittest import mock

import numpy as np

import rollbeam as rb
from rollbeam.io.dataset.loading import cache

ROOT = Path(__file__).resolve().parents[1]
BRIDGE = ROOT.parent / "shared/samples/rlds/octo-bridge"
LEROBOT_PYTHON = os.environ.get("LEROBOT_PYTHON", ROOT / ".venv-lerobot/bin/python")
CAMERA, EPISODES, LENGTH, FRAMES, BATCH, REPEATS = "obs.images.top", 4, 150, 192, 32, 5


def lerobot(*arguments):
    command = [LEROBOT_PYTHON, Path(__file__).with_name("media_lerobot.py"), *arguments]
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "SVT_LOG": "1"}
    done = subprocess.run(list(map(str, command)), env=environment, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return done.stdout


def size(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def converted(name, source, folder, to):
    """Prints the sizes of a source, of its dataset and of that dataset's export."""
    rb.convert(source, dataset := folder / f"{to}-dataset", workers=1)
    rb.convert(dataset, export := folder / f"{to}-export", to=to, workers=1)
    ratios = " | ".join(f"{size(each) / size(source):.2f}" for each in (dataset, export))
    print(f"| {name} | {size(source) / 1e6:.1f} MB | {ratios} |", flush=True)
    return dataset


def our_frames(dataset, rows):
    """The least seconds for these rows of a dataset that was just opened, and for the same rows again."""
    passes = []
    for _ in range(REPEATS):
        steps = rb.open_dataset(dataset).steps(columns=[CAMERA])
        checksums = [zlib.crc32(frame) for frame in steps[rows[:8]][CAMERA]]
        times = [time.process_time()]
        for _ in range(2):
            for batch in np.split(rows, FRAMES // BATCH):
                steps[batch]
            times.append(time.process_time())
        passes.append(np.diff(times))
    return np.min(passes, axis=0), checksums


def main(rlds, folder):
    print("| Source | Its size | Dataset | Export |\n|---|---|---|---|")
    bridge = converted("RLDS", rlds, folder, "rlds")
    episodes = rb.open_dataset(bridge).episodes()
    np.save(folder / "frames.npy", np.concatenate([each.obs["image_0"] for each in episodes]))
    lerobot("make", source := folder / "lerobot", folder / "frames.npy", EPISODES, LENGTH)
    dataset = converted("LeRobot", source, folder, "lerobot")

    best = {}
    for seed in range(3):
        rows = np.random.default_rng(seed).choice(EPISODES * LENGTH, FRAMES, replace=False)
        np.save(folder / "rows.npy", rows)
        theirs = json.loads(lerobot("load", source, folder / "rows.npy", REPEATS).splitlines()[-1])
        ours, checksums = our_frames(dataset, rows)
        with mock.patch.object(cache, "HELD_BYTES", size(dataset) // 4):
            (_, bounded), others = our_frames(dataset, rows)
        if not checksums == others == theirs["checksums"]:
            sys.exit("The two loaders give different pixels.")
        names = (f"Rollbeam, {state}" for state in ("just opened", "bytes in memory", "a quarter in memory"))
        timings = (
            *zip(names, (*ours, bounded), strict=True),
            (f"LeRobot, {theirs['backend']}", theirs["seconds"]),
        )
        for name, seconds in timings:
            best[name] = max(best.get(name, 0), FRAMES / seconds)
    print("\n| Loader | Random frames a second |\n|---|---|")
    print(*(f"| {name} | {rate:.0f} |" for name, rate in best.items()), sep="\n")


if __name__ == "__main__":
    logging.getLogger("rollbeam").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory(prefix="rollbeam-") as temporary:
        main(Path(sys.argv[1]) if sys.argv[1:] else BRIDGE, Path(temporary))
