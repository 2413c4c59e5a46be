"""The record template's launcher: it builds the graph, submits it and exits."""

import sys

from rollbeam.cli.templates import exit_on_error, parse
from rollbeam.pipelines.running import launch

if __name__ == "__main__":
    with exit_on_error():
        job, beam_args = parse("record", sys.argv[1:])
        launch(job, beam_args)
