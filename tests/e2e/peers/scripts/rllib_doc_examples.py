"""Usage: rllib_doc_examples.py FOLDER. Records a run by the docs' example, and evaluates its checkpoint."""

import contextlib
import io
import json
import os
import shlex
import sys
from pathlib import Path

import numpy as np
import ray
import torch
from ray.rllib.core.rl_module import RLModule

from rollbeam.cli.main import run
from tests.e2e.docs.not_run import peer_example
from tests.support.cli import stored_rows


def command(*arguments):
    with contextlib.redirect_stdout(io.StringIO()) as out:
        assert run([*arguments, "--json"]) == 0
    return json.loads(out.getvalue())


def main(folder):
    os.chdir(folder)
    ray.init(
        address="local",
        num_cpus=4,
        object_store_memory=200 << 20,
        include_dashboard=False,
        _node_ip_address="127.0.0.1",
    )
    *training, stopping = peer_example("callback").replace("s3://bucket", str(folder)).splitlines()
    names, checkpoint = {}, folder / "checkpoint_000010"
    exec("\n".join(training), names)
    names["algo"].save_to_path(checkpoint)
    sampled = names["algo"].metrics.peek(("env_runners", "num_env_steps_sampled_lifetime"))
    exec(stopping, names)
    ray.shutdown()

    command("record", "CartPole-v1", "data/converted", "--episodes=50", "--seed=0")
    result = command(*shlex.split(peer_example("checkpoint"))[1:])
    module = RLModule.from_checkpoint(checkpoint / "learner_group/learner/rl_module/default_policy")
    obs = torch.from_numpy(np.array(stored_rows("data/converted")["obs"].to_pylist(), np.float32))
    probs = module.forward_inference({"obs": obs})["action_dist_inputs"].softmax(dim=1)
    print(json.dumps({"sampled": int(sampled), "result": result, "probs": probs.tolist()}), flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
