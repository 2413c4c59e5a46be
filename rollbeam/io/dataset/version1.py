"""Reading the commits of format version 1, which listed unfinished episodes in the log itself.

Those lists are summed as the commits are read. The first later commit moves what the data files cannot
tell into a file of notes.
"""

from typing import Any

from rollbeam.io.dataset.origins import without_secrets

Json = dict[str, Any]
_ENDED = -1


def upgraded(commit: Json) -> Json:
    """The commit with the keys of version 2. What it says of episodes is under `version1`."""
    episodes = {
        "is_open": {eps_id: not pieces[-1][2] for eps_id, pieces in commit["partial"].items()},
        "completed": list(commit["completed"]),
        "passed_over": dict(commit["passed_over"]),
        "last_rows": dict(commit.get("last_rows", {})),
    }
    added: Json = {
        "origin": without_secrets(commit["origin"]),
        "open": 0,
        "unfinished": 0,
        "notes": None,
        "dropped": [],
        "state": None,
        "version1": episodes,
    }
    return commit | added | {"files": [_upgraded_file(file) for file in commit["files"]]}


def _upgraded_file(file: Json) -> Json:
    # A column's range covered first rows only, which cannot tell whether it varies within episodes.
    ranges = {name: None if name.startswith(".") else known for name, known in file["statistics"].items()}
    unknown = dict.fromkeys(("encoding", "has_received_actions", "columns", "gaps"))
    return file | {"statistics": ranges, "features": [], **unknown}


def no_episodes() -> Json:
    return {"is_open": {}, "passed_over": {}, "last_rows": {}}


def apply(held: Json, commit: Json) -> int:
    """Add a commit's lists to `held`, and return the change in the number of open episodes.

    `is_open` has a key for each episode that is not whole.
    """
    is_open = commit["is_open"]
    were_open = sum(held["is_open"].pop(eps_id, False) for eps_id in (*is_open, *commit["completed"]))
    for name in held:
        held[name] |= commit[name]
    ended = (eps_id for eps_id, still in is_open.items() if not still)
    for eps_id in (*ended, *commit["completed"], *commit["passed_over"]):
        held["last_rows"].pop(eps_id, None)
        if held["passed_over"].get(eps_id) == _ENDED:
            del held["passed_over"][eps_id]
    return int(sum(is_open.values()) - were_open)
