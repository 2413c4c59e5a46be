"""Parses [[message, JSON text], ...] with Google's client. Each gives what was understood, or the error."""

import json
import sys

from google.cloud import dataflow_v1beta3
from google.protobuf.json_format import ParseError


def parsed(name, text):
    kind = getattr(dataflow_v1beta3, name)
    try:
        return kind.to_dict(kind.from_json(text))
    except ParseError as error:
        return str(error)


print(json.dumps([parsed(*pair) for pair in json.loads(sys.argv[1])]))
