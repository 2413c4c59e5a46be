"""The options, Python names, make targets, extras and links that the pages mention all exist."""

import argparse
import pkgutil
import re
import tomllib
from functools import cache
from urllib.parse import unquote, urlsplit

import pytest
from apache_beam.options.pipeline_options import PipelineOptions
from apache_beam.runners.dask import dask_runner  # noqa: F401 (declares Dask's options)

import rollbeam as rb
from tests.e2e.docs.command_line import COMMANDS, options
from tests.e2e.docs.manual import PAGES, parse, split
from tests.support.cli import PROJECT

OPTION = r"(?<![\w-])--[a-z][\w-]*"
OTHER_PROGRAMS = ("pip ", "dask ", "python -m apache_beam.")
# The scripts whose options a page describes, besides the commands'.
SCRIPTS = {"docs/dataflow.md": "templates/flex.py", "docs/benchmarks.md": "benchmarks/peers/__main__.py"}
METADATA_KEYS = ("rollbeam.output", "rollbeam.bounds", "rollbeam.segments")


def inline(tokens):
    return [child for token in tokens for child in token.children or ()]


def code(page, tokens):
    blocks = [each.text for token in tokens if token.type == "fence" for each in split(page, token)]
    return blocks + [token.content for token in inline(tokens) if token.type == "code_inline"]


@cache
def beam_options():
    parser = argparse.ArgumentParser(conflict_handler="resolve")
    for group in PipelineOptions.__subclasses__():
        group._add_argparse_args(parser)
    return set(parser._option_string_actions)


def known_options(page, text):
    known = {"--help"}
    if named := re.findall(rf"(?:^|rollbeam )({'|'.join(COMMANDS)}) ", text):
        return known.union(*map(options, named), beam_options() if " -- " in text else ())
    if page in SCRIPTS:
        known.update(re.findall(rf'add_argument\(\s*"({OPTION})"', (PROJECT / SCRIPTS[page]).read_text()))
    return known.union(["--version"], beam_options(), *map(options, COMMANDS))


def is_importable(name):
    try:
        pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        return False
    return True


def faults_in_code(page, text):
    if not text.startswith(OTHER_PROGRAMS):
        yield from set(re.findall(OPTION, text)) - known_options(page, text)
    for module, first, rest in re.findall(r"(?<![\w/.])(rb|rollbeam)\.(\w+)((?:\.\w+)*)", text):
        name = f"rollbeam.{first}{rest}"
        if (module == "rb" and first not in rb.__all__) or not (name in METADATA_KEYS or is_importable(name)):
            yield f"{module}.{first}{rest}"
    for target in re.findall(r"^make ([\w-]+)", text):
        if f"\n{target}:" not in (PROJECT / "Makefile").read_text():
            yield target
    for names in re.findall(r"\.\[([\w,]+)\]", text):
        project = tomllib.loads((PROJECT / "pyproject.toml").read_text())["project"]
        yield from set(names.split(",")) - set(project["optional-dependencies"])


@cache
def anchors(path):
    """As GitHub names headings."""
    tokens, found = parse(path.read_text()), []
    for index, token in enumerate(tokens):
        if token.type == "heading_open":
            title = "".join(child.content for child in tokens[index + 1].children)
            found.append(re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-"))
    return {f"{name}-{n}" if n else name for name in found for n in range(found.count(name))}


def is_broken(page, link):
    parts = urlsplit(link)
    if parts.scheme:
        return False
    path = ((PROJECT / page).parent / unquote(parts.path)).resolve() if parts.path else PROJECT / page
    if not (path.exists() and path.is_relative_to(PROJECT)):
        return True
    return bool(parts.fragment) and unquote(parts.fragment) not in anchors(path)


def faults(page, markdown):
    tokens = parse(markdown)
    links = [token.attrs[key] for token in inline(tokens) for key in ("href", "src") if key in token.attrs]
    found = [fault for text in code(page, tokens) for fault in faults_in_code(page, text)]
    return found + [link for link in links if is_broken(page, link)]


@pytest.mark.parametrize("page", PAGES)
def test_what_the_page_mentions_exists(page):
    assert faults(page, (PROJECT / page).read_text()) == []


@pytest.mark.parametrize(
    ("markdown", "fault"),
    [
        ("| a |\n|---|\n| `--sead N` |", "--sead"),
        ("`rollbeam verify --gamma 1`", "--gamma"),
        ("```sh\nrollbeam record ENV DATASET\n    [--gamma G]\n```", "--gamma"),
        ("`rollbeam convert a b -- --runer=X`", "--runer"),
        ("`rb.Rollouts`", "rb.Rollouts"),
        ("`rb.errors`", "rb.errors"),
        ("`rb.Episodes.from_lists(...)`", "rb.Episodes.from_lists"),
        ("`rollbeam.formats.Reader`", "rollbeam.formats.Reader"),
        ("`make tests`", "tests"),
        ("`pip install '.[s3,s4]'`", "s4"),
        ("[a](missing.md)", "missing.md"),
        ("![a](images/missing.png)", "images/missing.png"),
        ("[a](commands.md#record), [b](commands.md#replay)", "commands.md#replay"),
        ("[a](#nowhere)", "#nowhere"),
    ],
)
def test_a_wrong_mention_is_found(markdown, fault):
    assert faults("docs/api.md", markdown) == [fault]
