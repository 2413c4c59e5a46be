"""The real command line, as something to check the docs against."""

import typer

from rollbeam.cli.main import app

COMMANDS = typer.main.get_command(app).commands


def parameters(command, kind):
    return [each for each in COMMANDS[command].params if each.param_type_name == kind]


def options(command):
    return {name: option for option in parameters(command, "option") for name in option.opts}


def parsed(command, *arguments):
    """The values by option or argument, such as `--to` or `DATASET`. Nothing is run."""
    ours = list(arguments[: arguments.index("--")] if "--" in arguments else arguments)
    values = COMMANDS[command].make_context(command, ours).params
    by_option = {name: values[option.name] for name, option in options(command).items()}
    return by_option | {each.metavar: values[each.name] for each in parameters(command, "argument")}
