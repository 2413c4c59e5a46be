"""What any command must have done, beyond exiting with 0."""

import contextlib
import io
import json
import re
from pathlib import Path

import pytest

from rollbeam.cli.main import run
from tests.e2e.docs.command_line import parsed
from tests.support.cli import stored_rows

NUMBER = r"-?[\d,]*\.?\d+(?:e[+-]?\d+)?"


def answer(*arguments):
    """A command's JSON, apart from what the examples print."""
    with contextlib.redirect_stdout(io.StringIO()) as out:
        assert run([*map(str, arguments), "--json"]) == 0
    return json.loads(out.getvalue())


def verified(dataset):
    found = answer("verify", dataset)
    assert found["ok"] and found["steps"] > 0
    if "://" not in str(dataset):
        assert found["steps"] == len(stored_rows(dataset))
    return found


def figures(label, shown):
    """The first number after `label`, on each line that begins with it."""
    return [float(each.replace(",", "")) for each in re.findall(rf"^ *{label} +({NUMBER})", shown, re.M)]


def discounted_return(dataset, gamma):
    rows = stored_rows(dataset).to_pandas()
    return (rows.rewards * gamma**rows.t).sum() / rows.eps_id.nunique()


def _is_whole_dataset(path, given):
    return Path(path, "_commits").is_dir() and not given["--where"]


def _wrote(destination, given, shown):
    found = verified(destination) if given["--to"] == "transitions" else answer("inspect", destination)
    assert f"{found['steps']:,} steps" in shown
    return found


def _recorded(given, shown):
    assert _wrote(given["DATASET"], given, shown)["episodes"] == int(given["--episodes"])
    return True


def _converted(given, shown):
    _wrote(given["DESTINATION"], given, shown)
    return False  # Only the page's own check knows what the source held.


def _evaluated(given, shown):
    assert len(figures("WPDIS", shown)) == len(given["--policy"]), shown
    if _is_whole_dataset(given["DATA"], given):
        logged = discounted_return(given["DATA"], float(given["--gamma"] or 1))
        assert figures("Logged mean return:", shown) == pytest.approx([logged], rel=1e-3)
        return True
    return False


def _trained(given, shown):
    assert Path(given["--checkpoints"], "final.onnx").exists()
    if given["--record"]:
        assert verified(given["--record"])["steps"] >= int(given["--steps"])
    return True


def _inspected(given, shown):
    if _is_whole_dataset(given["DATA"], given):
        rows = stored_rows(given["DATA"])
        assert figures("steps", shown) == [len(rows)]
        assert figures("episodes", shown) == [len(rows["eps_id"].unique())]
        return True
    return False


def _cleaned(given, shown):
    verified(given["DATASET"])
    return True


def _compacted(given, shown):
    return verified(given["DATASET"])["files"] == 1


_CHECKS = {
    "record": _recorded,
    "convert": _converted,
    "evaluate": _evaluated,
    "train": _trained,
    "inspect": _inspected,
    "verify": _cleaned,
    "clean": _cleaned,
    "compact": _compacted,
    **dict.fromkeys(("history", "delete", "restore"), lambda *_: False),
}


def check_command(arguments, shown):
    """Returns whether the outcome was compared with what it should be."""
    given = parsed(*arguments)
    if given.get("--report"):
        assert "<img" in Path(given["--report"]).read_text()
    return _CHECKS[arguments[0]](given, shown)
