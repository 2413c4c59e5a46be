"""LeRobot's side of `benchmarks.media`, which runs this in LeRobot's own environment.

python media_lerobot.py make ROOT FRAMES.npy EPISODES LENGTH    writes a dataset with LeRobot's defaults
python media_lerobot.py load ROOT ROWS.npy REPEATS              prints the least time to load those rows
"""

import json
import sys
import time
import timeit
import zlib
from collections import deque

import numpy as np
import torch
from lerobot.datasets.lerobot_dataset import LeRobotDataset
from lerobot.utils.import_utils import get_safe_default_video_backend
from PIL import Image

CAMERA, HEIGHT, WIDTH = "observation.images.top", 480, 640


def make(root: str, frames_path: str, episodes: str, length: str) -> None:
    """The frames are shown one after the other, enlarged, with a little sensor noise."""
    frames, rng = np.load(frames_path), np.random.default_rng(0)
    joints = {"dtype": "float32", "shape": (6,), "names": None}
    camera = {"dtype": "video", "shape": (HEIGHT, WIDTH, 3), "names": ["height", "width", "channels"]}
    features = {CAMERA: camera, "observation.state": joints, "action": joints}
    dataset = LeRobotDataset.create("local/media", 30, root=root, features=features)
    for step in range(int(episodes) * int(length)):
        pixels = np.asarray(Image.fromarray(frames[step % len(frames)]).resize((WIDTH, HEIGHT)))
        noisy = np.clip(pixels + rng.integers(-2, 3, pixels.shape), 0, 255).astype(np.uint8)
        state, action = rng.normal(size=(2, 6)).astype(np.float32)
        dataset.add_frame({CAMERA: noisy, "observation.state": state, "action": action, "task": "pick"})
        if (step + 1) % int(length) == 0:
            dataset.save_episode()
    dataset.finalize()


def load(root: str, rows_path: str, repeats: str) -> None:
    torch.set_num_threads(1)
    dataset, rows = LeRobotDataset("local/media", root=root, return_uint8=True), np.load(rows_path).tolist()
    first = [dataset[row][CAMERA].permute(1, 2, 0).contiguous().numpy() for row in rows[:8]]
    passes = timeit.repeat(
        lambda: deque(map(dataset.__getitem__, rows), 0),
        timer=time.process_time,
        repeat=int(repeats),
        number=1,
    )
    print(
        json.dumps(
            {
                "seconds": min(passes),
                "backend": get_safe_default_video_backend(),
                "checksums": [zlib.crc32(frame) for frame in first],
            }
        )
    )


if __name__ == "__main__":
    {"make": make, "load": load}[sys.argv[1]](*sys.argv[2:])
