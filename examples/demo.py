"""Record one policy, estimate a second from those rows, then play the second to see how close that came.

Usage: python examples/demo.py FOLDER
"""

import json
import subprocess
import sys
from pathlib import Path

EXAMPLES = Path(__file__).resolve().parent
LOGGER, CANDIDATE = "cartpole_policies:logging_policy", "cartpole_policies:candidate"


def rollbeam(*arguments):
    words = [str(argument) for argument in arguments]
    print("$ rollbeam", *words, flush=True)
    command = [sys.executable, "-m", "rollbeam", *words, "--json"]
    return json.loads(subprocess.run(command, cwd=EXAMPLES, stdout=subprocess.PIPE, check=True).stdout)


def main(folder):
    amount = ["--episodes", 20_000]
    rollbeam("record", "CartPole-v1", folder / "logged", "--policy", LOGGER, *amount, "--seed", 0)
    result = rollbeam("evaluate", folder / "logged", "--policy", CANDIDATE)
    played = rollbeam("record", "CartPole-v1", folder / "played", "--policy", CANDIDATE, *amount, "--seed", 1)

    print(f"\n{'Logging policy, real return':<30}{result['behaviour']['value']:6.2f}")
    for name, estimate in result["policies"][0]["estimates"].items():
        label = f"Candidate, {name.upper()} estimate"
        print(f"{label:<30}{estimate['value']:6.2f}   ({estimate['low']:.2f} to {estimate['high']:.2f})")
    print(f"{'Candidate, real return':<30}{played['reward_sum'] / played['episodes']:6.2f}")


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
