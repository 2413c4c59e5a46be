"""Writes each template's metadata.json from its parser. Run it after changing a command's options."""

import json
import re
from pathlib import Path
from typing import Any

from rollbeam.cli.templates import Parameter, in_parameters, parameters

DESCRIPTIONS = {
    "record": "Play a policy in a Gymnasium environment and write its steps as Parquet.",
    "convert": "Append logged episodes to a Parquet dataset. Run again, it converts only the new files.",
    "evaluate": "Estimate policies' returns from logged episodes, and save the result and a report.",
    "stream": "Write step events from Pub/Sub to a Parquet dataset, and evaluate policies in each window.",
}
# Where the command's own text does not suit a form.
_HELP = {
    "dataset": "A new or existing dataset.",
    "return_range": "The returns possible, even if never logged: LOW,HIGH.",
    "env_kwargs": "Arguments for the environment, as JSON.",
    "storage_options": "Settings for the cloud store's client, as JSON. Secrets are refused.",
}
_TYPES = {bool: "BOOLEAN", int: "NUMBER"}
_PATTERNS = {bool: "^(true|false)$", int: "^-?[0-9]+$"}


def _described(parameter: Parameter, others: list[Parameter]) -> dict[str, Any]:
    text = in_parameters(_HELP.get(parameter.name, parameter.help), others)
    text = text.removesuffix(" Repeat it for several.")
    if re.search("[|=]", parameter.form or ""):
        text += f" Form: {parameter.form}."
    if parameter.kind is list:
        text += " One value, or a JSON array of strings."
    if parameter.default is not None and not parameter.required and parameter.kind is not bool:
        text += f" Default: {parameter.default}."
    kind = "PUBSUB_SUBSCRIPTION" if parameter.name == "subscription" else _TYPES.get(parameter.kind, "TEXT")
    described = {
        "name": parameter.name,
        "label": parameter.name.replace("_", " ").capitalize(),
        "helpText": text,
        "paramType": kind,
        "isOptional": not parameter.required,
    }
    return described | ({"regexes": [_PATTERNS[parameter.kind]]} if parameter.kind in _PATTERNS else {})


def metadata(template: str) -> dict[str, Any]:
    ours = parameters(template)
    return {
        "name": f"Rollbeam {template}",
        "description": DESCRIPTIONS[template],
        "streaming": template == "stream",
        "parameters": [_described(parameter, ours) for parameter in ours],
    }


if __name__ == "__main__":
    for name in DESCRIPTIONS:
        (Path(__file__).parent / name / "metadata.json").write_text(
            json.dumps(metadata(name), indent=2) + "\n"
        )
