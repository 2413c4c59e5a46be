"""The Flex Templates' parameters: the commands' own options, in the form that a launcher passes."""

import contextlib
import difflib
import functools
import inspect
import json
import re
import sys
import typing
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Annotated, Any

import typer

import rollbeam
from rollbeam.cli import options as opt
from rollbeam.cli.commands import POLICY_HELP, convert_keywords, evaluate_keywords, record_keywords
from rollbeam.cli.options import Keywords, argument, as_flag, option, with_group, write_options
from rollbeam.errors import RollbeamError, UsageError, worded
from rollbeam.io.storage.secrets import without_secrets
from rollbeam.report.console import tell

# The first four would abbreviate options of Beam's.
_RENAMED = {
    "transform": "transform_function",
    "env": "gym_env",
    "data": "source",
    "output": "output_json",
    "report": "report_html",
    "from": "source_format",
}
# An export claims its destination as the graph is built, and a launcher must not touch storage.
_EXPORT_OPTIONS = ("to", "pack", "fps")


@with_group("writing", write_options)
def stream_job(
    *,
    subscription: Annotated[str, argument("SUBSCRIPTION", "projects/PROJECT/subscriptions/NAME.")],
    dataset: Annotated[str, argument("DATASET", "A new or existing dataset.")],
    dead_letters: Annotated[str, option("--dead-letters", "FOLDER", "For events that cannot be used.")],
    spaces: Annotated[str | None, option("--spaces", "ENV", "Take the spaces from this environment.")] = None,
    episode_timeout: Annotated[
        str, option("--episode-timeout", "AGE", "How long to wait for an episode's next step.")
    ] = "10m",
    max_file_seconds: Annotated[
        float, option("--max-file-seconds", "N", "Start a new file after this many seconds.")
    ] = 300,
    policies: Annotated[
        list[str] | None, option("--policy", "SPEC", f"To evaluate in each window: {POLICY_HELP}")
    ] = None,
    gamma: Annotated[float, option("--gamma", "G", "The discount.")] = 1.0,
    window: Annotated[str, option("--window", "AGE", "The length of an evaluation's window.")] = "1h",
    results: Annotated[str | None, option("--results", "FOLDER", "For each window's evaluation.")] = None,
    writing: Keywords,
    storage: opt.Storage = None,
) -> Any:
    from rollbeam.io.dataset.options import WriteOptions
    from rollbeam.io.storage.location import Location
    from rollbeam.pipelines.options import seconds
    from rollbeam.transforms.streaming.job import StreamJob

    if not re.fullmatch(r"projects/[^/]+/subscriptions/[^/]+", subscription):
        raise UsageError(
            f"the subscription is {subscription!r}", "Write projects/PROJECT/subscriptions/NAME."
        )
    storage_options = opt.json_object(storage, "storage_options")
    return StreamJob(
        subscription,
        Location.of(dataset, storage_options),
        WriteOptions.create(**writing),
        Location.of(dead_letters, storage_options),
        spaces=spaces,
        episode_timeout=seconds(episode_timeout),
        max_file_seconds=max_file_seconds,
        policies=tuple(policies or ()),
        gamma=gamma,
        window_seconds=seconds(window),
        results=None if results is None else Location.of(results, storage_options),
    )


_JOBS = {
    "record": record_keywords,
    "convert": convert_keywords,
    "evaluate": evaluate_keywords,
    "stream": stream_job,
}


@dataclass(frozen=True)
class Parameter:
    """One parameter of a Flex Template.

    `option` is None for what the command takes by position. `kind` is bool, int, float, list or str.
    """

    name: str
    option: str | None
    kind: type
    required: bool
    default: Any
    form: str | None
    help: str


@functools.cache
def _command(template: str) -> Any:
    app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)
    app.command()(_JOBS[template])
    return typer.main.get_command(app)


def parameters(template: str) -> list[Parameter]:
    declared, found = inspect.signature(_JOBS[template]).parameters, []
    for each in _command(template).params:
        option = each.opts[0] if each.opts[0].startswith("--") else None
        name = (option or each.name).removeprefix("--").replace("-", "_")
        hint = typing.get_args(declared[each.name].annotation)[0]
        hint = typing.get_args(hint)[0] if type(None) in typing.get_args(hint) else hint
        if name not in _EXPORT_OPTIONS and (template, name) != ("record", "format_option"):
            name, kind = _RENAMED.get(name, name), typing.get_origin(hint) or hint
            found.append(Parameter(name, option, kind, each.required, each.default, each.metavar, each.help))
    return found


def parse(template: str, arguments: Sequence[str]) -> tuple[Any, list[str]]:
    """The job, and the arguments that are Beam's. No storage is touched, and no environment is built."""
    ours = {each.name: each for each in parameters(template)}
    given, beam_args = _split(arguments, ours)
    if missing := [name for name, each in ours.items() if each.required and name not in given]:
        raise UsageError(
            f"the {template} template lacks {' and '.join(missing)}", "Add it to the parameters."
        )
    options: list[str] = []
    positional: list[str] = []
    for name, each in ours.items():
        if name in given:
            (options if each.option else positional).extend(_words(each, given[name]))
    try:
        with worded(as_parameter):
            parsed = _command(template)(
                [*options, "--", *positional], prog_name=template, standalone_mode=False
            )
            return parsed if template == "stream" else _job(template, parsed), beam_args
    except typer.TyperException as error:
        raise UsageError(
            in_parameters(without_secrets(error.format_message()), list(ours.values()))
        ) from error


def _job(template: str, keywords: dict[str, Any]) -> Any:
    from rollbeam.pipelines.requirements import SpacesOf

    if keywords.get("spaces"):
        keywords["spaces"] = SpacesOf(keywords["spaces"])
    run = inspect.unwrap(getattr(rollbeam, template))(**keywords)
    if run.notice is not None:
        tell(*run.notice)
    return run.job


def as_parameter(name: str, value: object) -> str:
    """Spell an option as a template takes it. See `rollbeam.errors.option`."""
    if name == "beam_args":
        return "the job's options"
    flag, _, given = as_flag(name, value).removeprefix("--").partition(" ")
    parameter = _RENAMED.get(flag, flag.replace("-", "_"))
    return parameter if value is None else f"{parameter}={given or 'true'}"


def in_parameters(text: str, ours: Sequence[Parameter]) -> str:
    """Typer's text or a help text, with each option under its parameter's name."""
    names = {each.option: each.name for each in ours}
    return re.sub(r"--[a-z-]+", lambda match: names.get(match[0], match[0]), text)


def _split(arguments: Sequence[str], ours: dict[str, Parameter]) -> tuple[dict[str, str], list[str]]:
    given: dict[str, str] = {}
    beam_args, words = [], iter(arguments)
    for word in words:
        flag, equals, value = word.partition("=")
        name = flag.removeprefix("--")
        if name == flag or name not in ours:
            if name != flag:
                _refuse_near_miss(name, ours)
            beam_args.append(word)
        elif name in given:
            raise UsageError(f"{name} is given twice", "Give it once, and a list as a JSON array.")
        else:
            given[name] = value if equals else next(words, "")
    # A form's blank field arrives as empty text.
    return {name: value for name, value in given.items() if value}, beam_args


def _refuse_near_miss(name: str, ours: dict[str, Parameter]) -> None:
    """Beam only logs an option that it does not know. A launcher may pass some, so those stay allowed."""
    if name in _EXPORT_OPTIONS:
        raise UsageError("a template writes transitions only", "Export with the command line.", place=name)
    spelt = name.replace("-", "_")
    if near := difflib.get_close_matches(_RENAMED.get(spelt, spelt), ours, n=1, cutoff=0.8):
        raise UsageError(f"there is no parameter {name!r}", f"Did you mean {near[0]}?")


def _words(parameter: Parameter, text: str) -> list[str]:
    if parameter.kind is bool:
        if text.lower() not in ("true", "false"):
            raise UsageError(f"{parameter.name} is {text!r}", "Give true or false.")
        return [str(parameter.option)] if text.lower() == "true" else []
    values = _listed(parameter.name, text) if parameter.kind is list else [text]
    return [f"{parameter.option}={value}" if parameter.option else value for value in values]


def _listed(name: str, text: str) -> list[str]:
    if not text.lstrip().startswith("["):
        return [text]
    with contextlib.suppress(json.JSONDecodeError):
        values: list[str] = json.loads(text)
        if all(isinstance(value, str) for value in values):
            return values
    raise UsageError(f"{name} is not a JSON array of strings", 'Give one value, or write ["a", "b"].')


@contextlib.contextmanager
def exit_on_error() -> Iterator[None]:
    """Turn an error into one line in the launcher's log, and the command line's exit status."""
    try:
        with worded(as_parameter):
            yield
    except RollbeamError as error:
        tell("Error", str(error))
        sys.exit(2 if isinstance(error, UsageError) else 1)
