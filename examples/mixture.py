"""Record a medium and an expert CartPole policy, and mix them into FOLDER/mixture.

Usage: python examples/mixture.py FOLDER
"""

import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np


def _balancing(strength):
    def act(obs):
        push = np.tanh(obs @ [0.5, 1.5, 15, 4])
        return {"logits": np.stack([np.zeros_like(push), strength * push], axis=1)}

    return act


def medium():
    return _balancing(1)


def expert():
    return _balancing(10)


def rollbeam(*arguments):
    words = [str(argument) for argument in arguments]
    print("$ rollbeam", shlex.join(words), flush=True)
    # From this folder, so that `--policy mixture:expert` finds this module.
    subprocess.run([sys.executable, "-m", "rollbeam", *words], cwd=Path(__file__).parent, check=True)


def main(folder):
    for seed, (skill, episodes) in enumerate({"medium": 100, "expert": 20}.items()):
        options = ["--episodes", episodes, "--seed", seed, "--tag", f"skill={skill}"]
        rollbeam("record", "CartPole-v1", folder / skill, "--policy", f"mixture:{skill}", *options)
    rollbeam("convert", folder / "medium", folder / "expert", folder / "mixture")
    rollbeam("inspect", folder / "mixture", "--by", "skill")


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
