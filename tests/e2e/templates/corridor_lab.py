"""A user's own environment, policy and logs, small enough to solve by hand, and what a launcher passes."""

import itertools
import json
import math

import numpy as np

from tests.support.peers import REPOSITORY

TEMPLATES = ("record", "convert", "evaluate", "stream")
FOLDER = REPOSITORY / "templates"
ENV, POLICY = "corridor:Corridor", "lab.policy:leaning"
# Three steps, each paying the action, which the policy takes with probability 3/4.
VALUE = 3 * 0.75
IMPORTED = "imported.log"

_NOTE_IMPORT = f"""
import os
with open(os.path.join(os.environ["LAB_NOTES"], "{IMPORTED}"), "a") as notes:
    print(__file__, file=notes)
"""
_MODULES = {
    "corridor.py": _NOTE_IMPORT
    + """
import gymnasium as gym

class Corridor(gym.Env):
    observation_space, action_space = gym.spaces.Discrete(4), gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.place = 0
        return 0, {}

    def step(self, action):
        self.place += 1
        return self.place, float(action), self.place == 3, False, {}
""",
    "lab/__init__.py": _NOTE_IMPORT,
    "lab/odds.json": "[0.25, 0.75]",
    "lab/.env": "TOKEN=stays-at-home",
    "lab/policy.py": """
import json, pathlib
from lab_maths import logits

def leaning():
    odds = json.loads(pathlib.Path(__file__).with_name("odds.json").read_text())
    return lambda obs: {"logits": logits(odds, len(obs))}
""",
    "lab_maths.py": "import numpy as np\n\ndef logits(odds, rows):\n    return np.log([odds] * rows)\n",
    "unrelated.py": "",
}


def write_modules(folder):
    for name, text in _MODULES.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def logged_steps():
    """Each of the eight ways through, once, as a uniform policy would log them."""
    return [
        {"eps_id": f"e{number}", "t": t, "obs": t, "actions": action, "rewards": float(action)}
        | {"new_obs": t + 1, "terminateds": t == 2, "truncateds": False, "action_logp": math.log(0.5)}
        for number, actions in enumerate(itertools.product((0, 1), repeat=3))
        for t, action in enumerate(actions)
    ]


def as_csv(steps):
    return "".join(",".join(map(str, row)) + "\n" for row in (steps[0], *map(dict.values, steps))).encode()


def assert_played(rows, episodes):
    assert len(set(rows["eps_id"].to_pylist())) == episodes
    assert rows["t"].to_pylist() == rows["obs"].to_pylist() == [0, 1, 2] * episodes
    assert rows["new_obs"].to_pylist() == [1, 2, 3] * episodes
    actions = rows["actions"].to_numpy()
    assert rows["rewards"].to_pylist() == actions.tolist()
    np.testing.assert_allclose(np.exp(rows["action_logp"].to_numpy()), 0.25 + actions / 2, rtol=1e-6)


def metadata(template):
    return json.loads((FOLDER / template / "metadata.json").read_text())


def flags(parameters):
    return [f"--{name}={value}" for name, value in parameters.items()]


def launcher_flags(runner, folder="gs://bkt/launcher"):
    return flags(
        {
            "runner": runner,
            "project": "test-project",
            "region": "us-central1",
            "job_name": "rollbeam-test",
            "temp_location": f"{folder}/tmp",
            "staging_location": f"{folder}/staging",
            "template_location": f"{folder}/staging/template_launches/1/job_object",
            "service_account_email": "worker@test-project.iam.gserviceaccount.com",
            "max_num_workers": 4,
        }
    )
