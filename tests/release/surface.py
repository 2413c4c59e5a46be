"""The documented interface, as lines of text. `python -m tests.release.surface` prints them."""

import contextlib
import dataclasses
import inspect
import io
import json
import re
import tempfile
from pathlib import Path

import typer
import yaml

import rollbeam as rb
from rollbeam import formats
from rollbeam.acting.policies.base import OUTPUT_KINDS, PolicyOptions
from rollbeam.cli.main import app, run
from rollbeam.io.dataset.loading.dataset import Dataset
from rollbeam.io.sources.contract import Task
from rollbeam.io.sources.registry import format_names, writable_formats
from rollbeam.learning.settings import Settings
from rollbeam.recording.background import RecordingStats
from tests.e2e.docs.manual import PAGES
from tests.support.cli import PROJECT

RECORDER = "stats add_outputs flush close"
# The members that the docs promise. The others are internal.
MEMBERS = {
    rb.Episodes: "from_arrays ids first_t lengths offsets terminated truncated whole obs actions rewards "
    "new_obs t is_last column replace columns num_steps __len__ __iter__",
    Dataset: "version num_episodes num_steps episode episodes transitions to_arrow __arrow_c_stream__",
    rb.RecordEpisodes: RECORDER,
    rb.RecordVectorEpisodes: RECORDER,
    RecordingStats: "buffered_rows rows_written files_written retries write_seconds",
    formats.Format: "recognises parts read reject",
    formats.Writer: "write finish open",
    formats.Part: "files location",
    Task: "part fingerprint",
}
NOT_CALLED = (rb.Episodes, rb.RollbeamError, formats.DataError, formats.Format, formats.Writer)
INTERNAL = ("self", "detail")
NOT_FOR_USERS = ("docs/architecture.md", "docs/benchmarks.md", "docs/evaluation-checks.md", "docs/scale.md")
# Their keys are the user's own names.
OPEN_OBJECTS = ("columns", "env_kwargs", "tags")


def parameters(name, function):
    yield name
    own = [each for each in inspect.signature(function).parameters.values() if each.name not in INTERNAL]
    for position, each in enumerate(own):
        place = {each.KEYWORD_ONLY: "keyword", each.VAR_KEYWORD: "any keyword"}.get(each.kind, position)
        yield f"{name} {place}: {each.replace(annotation=each.empty)}"


def python_lines():
    for module in (rb, formats):
        for name in module.__all__:
            public, label = getattr(module, name), f"{module.__name__}.{name}"
            yield from [label] if public in NOT_CALLED else parameters(label, public)
    for owner, members in MEMBERS.items():
        for name in members.split():
            label = f"{owner.__name__}.{name}"
            if name in getattr(owner, "__annotations__", ()) or not callable(getattr(owner, name)):
                yield label
            else:
                yield from parameters(label, getattr(owner, name))


def option_lines():
    program = typer.main.get_command(app)
    for name, command in {"": program, **program.commands}.items():
        for position, each in enumerate(command.params):
            named = each.opts[0] if each.param_type_name == "option" else f"{position}:"
            form = "" if getattr(each, "is_flag", False) else each.metavar
            marks = ["required" if each.required else f"default {each.default!r}"]
            marks += ["repeatable"] * (each.multiple or each.nargs == -1)
            yield " ".join(f"rollbeam {name} {named} {form} ({', '.join(marks)})".split())
    yield from (f"--from {name}" for name in format_names())
    yield from (f"--to {name}" for name in writable_formats())
    yield from (f"--set {name}" for name in Settings().texts())
    yield from (f"--policy SPEC,{field.name}=" for field in dataclasses.fields(PolicyOptions))
    yield from (f"--policy SPEC,output={kind}" for kind in OUTPUT_KINDS)


def template_lines():
    folder = PROJECT / "templates"
    for path in folder.glob("*/metadata.json"):
        for each in json.loads(path.read_text())["parameters"]:
            mark = "" if each.get("isOptional") else " (required)"
            yield f"template {path.parent.name} {each['name']}{mark}"
    for name in re.findall(r'^variable "(\w+)"', (folder / "schedule/variables.tf").read_text(), re.M):
        yield f"schedule variable {name}"
    for provider in yaml.safe_load((folder / "yaml/providers.yaml").read_text()):
        yield from (f"yaml {name}" for name in provider["transforms"])


def key_lines(label, value):
    for member in value if isinstance(value, list) else ():
        yield from key_lines(f"{label}[]", member)
    for key, member in value.items() if isinstance(value, dict) else ():
        yield f"{label}.{key}"
        if key not in OPEN_OBJECTS:
            yield from key_lines(f"{label}.{'*' if label.endswith('.estimates') else key}", member)


def json_lines():
    small = ("--set", "batch_steps=64", "--num-envs", "2", "--seed", "0")
    commands = [
        ["record", "FrozenLake-v1", "recorded", "--episodes", "100", "--seed", "0"],
        ["convert", "recorded", "converted"],
        ["convert", "recorded", "exported", "--to", "jsonl"],
        ["evaluate", "recorded", "--policy", "random", "--policy", "table.json", "--estimators", "all"],
        ["train", "CartPole-v1", "--steps", "64", "--checkpoints", "run", *small],
        ["inspect", "recorded", "--by", "length"],
        ["verify", "recorded"],
        ["compact", "recorded", "--layout", "compact"],
        ["delete", "recorded", "--where", "hash < 0.5", "--yes"],
        ["restore", "recorded", "--version", "1", "--yes"],
        ["history", "recorded"],
        ["clean", "recorded"],
    ]
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        Path("table.json").write_text(json.dumps({"probs": [0.2, 0.3, 0.3, 0.2]}))
        for command in commands:
            with contextlib.redirect_stdout(io.StringIO()) as printed:
                assert run([*command, "--json"]) == 0
            yield from key_lines(f"json of {command[0]}", json.loads(printed.getvalue()))


def is_shown(line, manual):
    """Whether the manual has the name that the line is about. An option's name may be spelt either way."""
    if ".__" in line:  # The docs show these by their use, as in len(batch).
        return True
    subject = re.match(r"rollbeam (?:\w+ )?--[\w-]+|.*: \**\w+|[^(]*", line)[0]
    name = re.findall(r"[\w-]+", subject)[-1]
    return re.search(rf"(?<![\w]){re.sub('[-_]', '[-_]', name.lstrip('-'))}(?![\w])", manual) is not None


def lines():
    manual = " ".join((PROJECT / page).read_text() for page in PAGES if page not in NOT_FOR_USERS)
    code = " ".join(re.findall(r"(?s)```.*?```|`[^`]*`", manual))
    return sorted(
        line
        for line in {*python_lines(), *option_lines(), *template_lines(), *json_lines()}
        if is_shown(line, code)
    )


if __name__ == "__main__":
    print(*lines(), sep="\n")
