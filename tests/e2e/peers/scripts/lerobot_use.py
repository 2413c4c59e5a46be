"""Runs jobs with LeRobot. It takes a file for the results, and JSON of [[name, *arguments]]."""

import json
import pickle
import sys
from pathlib import Path

import numpy as np
import torch
from lerobot.configs import DepthEncoderConfig, RGBEncoderConfig
from lerobot.datasets.dataset_tools import delete_episodes, merge_datasets
from lerobot.datasets.depth_utils import dequantize_depth
from lerobot.datasets.factory import resolve_delta_timestamps
from lerobot.datasets.lerobot_dataset import LeRobotDataset
from lerobot.datasets.streaming_dataset import StreamingLeRobotDataset
from lerobot.policies.act.configuration_act import ACTConfig
from lerobot.policies.factory import make_policy, make_pre_post_processors


def opened(root, **options):
    return LeRobotDataset("local/test", root=root, video_backend="pyav", **options)


def plain(item):
    return {key: value.numpy() if isinstance(value, torch.Tensor) else value for key, value in item.items()}


def load(root):
    dataset = opened(root)
    return {
        "frames": [plain(dataset[index]) for index in range(len(dataset))],
        "fps": dataset.fps,
        "robot_type": dataset.meta.robot_type,
        "stats": dataset.meta.stats,
    }


def stream(root):
    return [plain(item) for item in StreamingLeRobotDataset("local/test", root=root, video_backend="pyav")]


def train(root):
    """One step of a small ACT, set up as LeRobot's training script does it."""
    torch.manual_seed(0)
    sizes = {"dim_model": 32, "dim_feedforward": 32, "n_encoder_layers": 1, "n_vae_encoder_layers": 1}
    config = ACTConfig(
        pretrained_backbone_weights=None, chunk_size=4, n_action_steps=4, device="cpu", **sizes
    )
    meta = opened(root).meta
    dataset = opened(root, delta_timestamps=resolve_delta_timestamps(config, meta))
    policy = make_policy(config, ds_meta=meta)
    prepare, _ = make_pre_post_processors(config, dataset_stats=meta.stats)
    batch = prepare(next(iter(torch.utils.data.DataLoader(dataset, len(dataset), shuffle=True))))
    optimizer, before = torch.optim.AdamW(policy.parameters(), 1e-4), policy.model.action_head.weight.clone()
    loss, _ = policy.forward(batch)
    loss.backward()
    optimizer.step()
    return {
        "loss": loss.item(),
        "change": (policy.model.action_head.weight - before).abs().max().item(),
        "inputs": sorted(config.input_features),
        "outputs": sorted(config.output_features),
        "states": batch["observation.state"].numpy(),
    }


def merge(roots, output):
    merge_datasets([opened(root) for root in roots], "local/merged", output)


def delete(root, episodes, output):
    delete_episodes(opened(root), episodes, output)


def depths():
    return dequantize_depth(torch.arange(4096).reshape(1, 64, 64)).numpy().ravel()


def write(root, videos):
    """Three episodes, each in a data file of its own."""
    names, rng = ["height", "width", "channels"], np.random.default_rng(0)
    depth = {"shape": (64, 64, 1), "names": names}
    features = {
        "observation.state": {"dtype": "float32", "shape": (2,), "names": ["elbow", "wrist"]},
        "observation.images.wrist": {"dtype": "image", "shape": (32, 48, 3), "names": names},
        "observation.images.near": {"dtype": "image", **depth, "info": {"is_depth_map": True}},
        "observation.images.metres": {"dtype": "image", **depth, "info": {"is_depth_map": True}},
        "action": {"dtype": "float32", "shape": (2,), "names": {"motors": ["a", "b"]}},
        "next.reward": {"dtype": "float32", "shape": (1,), "names": None},
    }
    if videos:
        features["observation.grid"] = {"dtype": "int64", "shape": (2, 3), "names": None}
        features["observation.images.top"] = {"dtype": "video", "shape": (64, 64, 3), "names": names}
        for key in ("far", "far_metres"):
            features[f"observation.images.{key}"] = {
                "dtype": "video",
                **depth,
                "info": {"is_depth_map": True},
            }
    encoders = {"rgb_encoder": RGBEncoderConfig(), "depth_encoder": DepthEncoderConfig(depth_max=8.0)}
    dataset = LeRobotDataset.create(
        "local/test", 15, features, Path(root), "so101", data_files_size_in_mb=0.01, **encoders
    )
    for episode, length in enumerate((9, 8, 10)):
        for _ in range(length):
            frame = {"task": ("push", "pull")[episode % 2]}
            for key in features:
                shape, dtype = features[key]["shape"], features[key]["dtype"]
                if dtype not in ("image", "video"):
                    frame[key] = rng.uniform(0, 9, shape).astype(dtype)
                elif shape[2] == 3:
                    frame[key] = rng.integers(0, 256, shape, np.uint8)
                else:
                    metres = np.linspace(0.3, rng.uniform(1, 7), 4096, dtype=np.float32).reshape(shape)
                    frame[key] = metres if "metres" in key else (metres * 1000).astype(np.uint16)
            dataset.add_frame(frame)
        dataset.save_episode(parallel_encoding=False)
    dataset.finalize()


if __name__ == "__main__":
    jobs = {job.__name__: job for job in (load, stream, train, merge, delete, depths, write)}
    found = [jobs[name](*arguments) for name, *arguments in json.loads(sys.argv[2])]
    Path(sys.argv[1]).write_bytes(pickle.dumps(found))
    print(json.dumps({"jobs": len(found)}))
