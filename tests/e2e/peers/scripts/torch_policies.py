"""Usage: torch_policies.py FOLDER. Runs the commands on saved modules, and the API on an instance."""

import json
import sys
from pathlib import Path

import apache_beam as beam
import torch
from apache_beam.options.pipeline_options import PipelineOptions
from policy_checks import commands, shake
from torch import nn

import rollbeam as rb


class Agent(nn.Module):
    """Defined in the script, so a worker cannot import it."""

    def __init__(self, net):
        super().__init__()
        self.net = net

    def forward(self, obs):
        return torch.distributions.Categorical(logits=self.net(obs))


def in_a_worker_process(folder, agent):
    def as_line(episodes):
        return json.dumps([episodes.column(name).tolist() for name in ("obs", "actions", "action_logp")])

    options = PipelineOptions([], direct_running_mode="multi_processing")
    with beam.Pipeline("FnApiRunner", options) as pipeline:
        lines = pipeline | rb.Rollout("CartPole-v1", agent, episodes=3, seed=0) | beam.Map(as_line)
        lines | beam.io.WriteToText(str(folder / "rows"), shard_name_template="")
    obs, actions, logp = json.loads((folder / "rows").read_text().splitlines()[0])
    return [logp, agent.eval()(torch.tensor(obs)).log_prob(torch.tensor(actions)).tolist()]


def main(folder):
    torch.manual_seed(0)
    nets = [nn.Sequential(nn.Linear(4, 16), nn.Dropout(), nn.Tanh(), nn.Linear(16, 2)) for _ in range(2)]
    for net in nets:
        shake(net, 0.7)
    torch.save(nets[0], folder / "whole.pt")
    batch = ({0: torch.export.Dim("batch")},)
    program = torch.export.export(nets[1].eval(), (torch.zeros(2, 4),), dynamic_shapes=batch)
    torch.export.save(program, folder / "exported.pt2")

    def logp(which, obs, actions):
        return torch.distributions.Categorical(logits=nets[which].eval()(obs)).log_prob(actions)

    specs = (f"{folder / name},output=logits" for name in ("whole.pt", "exported.pt2"))
    instance = in_a_worker_process(folder, Agent(nets[0]))
    print(json.dumps({"commands": commands(folder / "data", *specs, logp), "instance": instance}))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
