"""Usage: minari_load.py ROOT OUTPUT ID... Pickles to OUTPUT what Minari reads from each dataset."""

import json
import os
import pickle
import sys

import minari

FIELDS = ("observations", "actions", "rewards", "terminations", "truncations")


def main(root, output, *ids):
    os.environ["MINARI_DATASETS_PATH"] = root
    found, answer = {}, {"listed": list(minari.list_local_datasets())}
    for name in ids:
        dataset = minari.load_dataset(name)
        found[name] = [{field: getattr(episode, field) for field in FIELDS} for episode in dataset]
        answer[name] = {
            "steps": dataset.spec.total_steps,
            "spaces": [repr(dataset.observation_space), repr(dataset.action_space)],
            "env": dataset.env_spec and dataset.recover_environment().spec.id,
        }
    with open(output, "wb") as file:
        pickle.dump(found, file)
    print(json.dumps(answer))


if __name__ == "__main__":
    main(*sys.argv[1:])
