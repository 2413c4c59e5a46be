"""Writes the manual's reference pages from the commands' help and the public docstrings."""

import inspect
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import docstring_parser
import typer

import rollbeam as rb
from rollbeam.cli.main import app
from rollbeam.io.dataset.loading.dataset import Dataset

DOCS = Path(__file__).parents[1]
NOTICE = "<!-- Written by `make reference`. Edit the source's help and docstrings, not this page. -->"
COMMANDS = typer.main.get_command(app).commands
# The members that are promised to users. The others are internal.
METHODS = {
    rb.Episodes: ("from_arrays", "replace", "column"),
    Dataset: ("episodes", "episode", "steps", "transitions", "statistics", "to_arrow"),
}

COMMANDS_INTRODUCTION = """\
`rollbeam COMMAND --help` prints the same options, and `rollbeam --version` the release.
`python -m rollbeam` is the same program. [Results](results.md) has the keys that `--json` prints,
the exit statuses and the errors."""
FUNCTIONS_INTRODUCTION = """\
These are the names in `rollbeam.__all__`, which keep working in later releases.
[Using Python](api.md) introduces them."""


def _prose(text: str) -> str:
    """Plain text as Markdown, in which a page's path is a link."""
    text = re.sub(r"docs/([\w/-]+\.md)", r"[\1](\1)", text)
    return re.sub(r"(`[^`]*`)|([*<])", lambda found: found[1] or f"\\{found[2]}", text)


def _usage(parameter: Any) -> str:
    if parameter.param_type_name == "argument":
        return parameter.metavar + "..." * (parameter.nargs == -1)
    return parameter.opts[0] if parameter.is_flag else f"{parameter.opts[0]} {parameter.metavar}"


def _entry(parameter: Any) -> str:
    text = _prose(parameter.help)
    if parameter.default is not None and parameter.default is not False:
        text += f" Default: `{parameter.default}`."
    if parameter.multiple and "Repeat" not in text:
        text += " Repeatable."
    return f"- `{_usage(parameter)}`: {text}"


def _commands() -> Iterator[str]:
    yield from ("# Commands", NOTICE, COMMANDS_INTRODUCTION)
    first_in: dict[str, str] = {}
    for name, command in COMMANDS.items():
        required = " ".join(_usage(each) for each in command.params if each.required)
        yield from (f"## {name}", f"```sh\nrollbeam {name} {required} [OPTIONS]\n```", _prose(command.help))
        own: list[str] = []
        shared: dict[str, list[str]] = {}
        for each in command.params:
            owner = first_in.setdefault(_entry(each), name)
            if owner == name or each.required:
                own.append(_entry(each))
            else:
                shared.setdefault(owner, []).append(f"`{each.opts[0]}`")
        yield "\n".join(own)
        for owner, options in shared.items():
            yield f"As for [{owner}](#{owner}): {', '.join(options)}."


def _signature(name: str, function: Any) -> str:
    signature = inspect.signature(function)
    bare = [
        each.replace(annotation=each.empty) for each in signature.parameters.values() if each.name != "self"
    ]
    text = f"{name}{signature.replace(parameters=bare, return_annotation=signature.empty)}"
    return textwrap.fill(text, 88, subsequent_indent="    ", break_on_hyphens=False)


def _described(heading: str, name: str, public: Any) -> Iterator[str]:
    yield heading
    if public not in (rb.Episodes, rb.RollbeamError):  # Users do not call these.
        yield f"```signature\n{_signature(name, public)}\n```"
    parsed = docstring_parser.parse(inspect.getdoc(public) or "", docstring_parser.Style.GOOGLE)
    yield _prose((parsed.description or "").strip())
    yield "\n".join(
        f"- `{each.arg_name}`: {_prose(' '.join(each.description.split()))}" for each in parsed.params
    )
    if parsed.returns:
        yield f"**Returns:** {_prose(parsed.returns.description)}"
    for each in parsed.raises:
        yield f"**Raises `{each.type_name}`:** {_prose(each.description)}"


def _functions() -> Iterator[str]:
    yield from ("# Functions and classes", NOTICE, FUNCTIONS_INTRODUCTION)
    for name in [*COMMANDS, *sorted(set(rb.__all__) - set(COMMANDS), key=str.swapcase)]:
        public = getattr(rb, name)
        yield from _described(f"## {name}", f"rb.{name}", public)
        owner = Dataset if public is rb.open_dataset else public
        for method in METHODS.get(owner, ()):
            label = f"{owner.__name__}.{method}"
            yield from _described(f"### {label}", label, getattr(owner, method))


def pages() -> dict[str, str]:
    """The text of each page, by its name in docs/."""
    parts = {"commands.md": _commands(), "functions.md": _functions()}
    return {name: "\n\n".join(filter(None, blocks)) + "\n" for name, blocks in parts.items()}


if __name__ == "__main__":
    for page, markdown in pages().items():
        (DOCS / page).write_text(markdown)
