"""The entry point: the one place where errors become a line and an exit status."""

import os
import sys
from collections.abc import Sequence
from typing import Annotated

import typer

from rollbeam.cli.commands import convert, evaluate, inspect, record, train
from rollbeam.cli.maintenance import clean, compact, delete, history, restore, verify
from rollbeam.cli.options import as_flag
from rollbeam.errors import RollbeamError, UsageError, describe, worded
from rollbeam.report.console import tell

app = typer.Typer(
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)


def _show_version(asked: bool) -> None:
    if asked:
        import importlib.metadata

        print(f"rollbeam {importlib.metadata.version('rollbeam')}")
        raise typer.Exit


@app.callback()
def _program(
    version: Annotated[
        bool,
        typer.Option("--version", help="Show the version and exit.", callback=_show_version, is_eager=True),
    ] = False,
) -> None:
    """Record, convert and evaluate reinforcement-learning episodes."""


for _command in (record, convert, evaluate, train, inspect, history, compact, delete, restore, verify, clean):
    app.command()(_command)

_PIPELINE_COMMANDS = ("record", "convert", "evaluate", "compact")


def run(arguments: Sequence[str]) -> int:
    """Run a command line, and return 0 (done), 1 (bad data or a failed run) or 2 (bad usage)."""
    ours, beam_args = list(arguments) or ["--help"], []
    if "--" in ours and ours[0] in _PIPELINE_COMMANDS:
        ours, beam_args = ours[: ours.index("--")], ours[ours.index("--") + 1 :]
    try:
        with worded(as_flag):
            status = app(ours, prog_name="rollbeam", standalone_mode=False, obj=beam_args)
    except RollbeamError as error:
        if os.environ.get("ROLLBEAM_TRACEBACK"):
            raise
        tell("Error", str(error))
        return 2 if isinstance(error, UsageError) else 1
    except OSError as error:  # Outside the dataset: a full temporary folder, or too many open files.
        if os.environ.get("ROLLBEAM_TRACEBACK"):
            raise
        tell(
            "Error", f"{describe(error)}. What was committed is safe: correct that and run the command again."
        )
        return 1
    except typer.TyperException as error:
        from rollbeam.io.storage.secrets import without_secrets

        command = getattr(getattr(error, "ctx", None), "command_path", "rollbeam")
        tell("Error", f"{without_secrets(error.format_message())} See `{command} --help`.")
        return 2
    if status == 130:
        tell("Interrupted", "what was committed is safe. Run the same command again to go on.")
    return int(status or 0)


def main() -> None:
    # As with `python -m`, a module in the working folder can be named as a policy or an environment.
    sys.path.append(os.getcwd())
    # Our matrices are small, and idle BLAS threads spin on the cores that other workers need.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    sys.exit(run(sys.argv[1:]))
