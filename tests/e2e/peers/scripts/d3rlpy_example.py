"""Usage: d3rlpy_example.py DATASET. Runs the example, and prints its return and what d3rlpy learns from."""

import contextlib
import io
import json
import runpy
import sys
from pathlib import Path

EXAMPLE = Path(__file__).resolve().parents[4] / "examples" / "train_d3rlpy.py"


def main(path):
    with contextlib.redirect_stdout(io.StringIO()) as shown:
        example = runpy.run_path(str(EXAMPLE), run_name="__main__")
    buffer = example["replay_buffer"](path)
    picked = (buffer.transition_picker(*buffer.buffer[index]) for index in range(buffer.transition_count))
    transitions = [
        [
            each.observation.tolist(),
            each.action.item(),
            each.reward.item(),
            None if each.terminal else each.next_observation.tolist(),
        ]
        for each in picked
    ]
    print(
        json.dumps({"return": float(shown.getvalue().split("Mean return:")[1]), "transitions": transitions})
    )


if __name__ == "__main__":
    main(sys.argv[1])
