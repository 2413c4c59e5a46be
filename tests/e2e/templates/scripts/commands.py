"""Runs [[the service's answer, *command line], ...]. Beam's client is real up to the call that submits."""

import contextlib
import io
import json
import sys

from apache_beam.runners.dataflow.internal.apiclient import DataflowApplicationClient
from google.api_core.exceptions import PermissionDenied
from google.cloud import dataflow_v1beta3
from worker import run_graph

from rollbeam.cli.main import run


def submit(client, job):
    if answer == "denied":
        raise PermissionDenied("no dataflow.jobs.create")
    if answer == "done":
        run_graph(job.proto_pipeline)
    return dataflow_v1beta3.Job(id="job-17", current_state=f"JOB_STATE_{answer.upper()}")


DataflowApplicationClient.submit_job_description = submit
outcomes = []
for answer, *arguments in json.loads(sys.argv[1]):  # noqa: B007
    with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.redirect_stderr(io.StringIO()) as err:
        outcomes.append([run(arguments), out.getvalue(), err.getvalue()])
print(json.dumps(outcomes))
