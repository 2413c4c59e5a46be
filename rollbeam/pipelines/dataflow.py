"""Getting a job and its code ready for Dataflow's workers."""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from apache_beam.options.pipeline_options import GoogleCloudOptions, SetupOptions, WorkerOptions
from apache_beam.options.pipeline_options_validator import PipelineOptionsValidator
from packaging.utils import canonicalize_name

from rollbeam.errors import RollbeamError, UsageError, describe, option, require
from rollbeam.io.stores.secrets import without_secrets
from rollbeam.pipelines import needs, wheels
from rollbeam.pipelines.user_code import find_user_code

# A requirement that names Rollbeam with no `@ URL` after it.
_FROM_A_REGISTRY = re.compile(r"^[ \t]*rollbeam(?![\w./-])(?![^#\n]*@)", re.IGNORECASE | re.MULTILINE)


def prepare(job: Any, options: Any) -> None:
    needs.refuse_local_paths(job)
    cloud = options.view_as(GoogleCloudOptions)
    # Beam would answer a missing or bad one by making a bucket, even in a dry run.
    if PipelineOptionsValidator(options, None).validate_gcs_path(cloud, "temp_location"):
        raise UsageError(
            f"--temp_location is {cloud.temp_location or 'missing'}, and Dataflow needs a folder in Cloud "
            "Storage",
            "Give it as gs://BUCKET/FOLDER.",
        )
    setup = options.view_as(SetupOptions)
    if setup.save_main_session is None:  # Beam would pickle the calling script's variables for the workers.
        setup.save_main_session = False
    if setup.requirements_file:
        try:
            listed = Path(setup.requirements_file).read_text("utf-8-sig", errors="replace")
        except OSError as error:
            raise UsageError(describe(error), "Check the path.", place="--requirements_file") from error
        if _FROM_A_REGISTRY.search(listed):
            raise UsageError(
                f"{setup.requirements_file} lists rollbeam, which is on no registry, so pip would fetch "
                "someone else's package",
                "Remove that line: Rollbeam sends itself to the workers.",
            )


def stage_code(job: Any, options: Any, folder: Path) -> list[str]:
    """Add wheels in `folder` to the options: the user's modules and, without an image, Rollbeam.

    Returns warnings.
    """
    setup, image = options.view_as(SetupOptions), options.view_as(WorkerOptions).sdk_container_image
    brings_packages = image or setup.requirements_file or setup.extra_packages or setup.setup_file
    code, staged, warnings = find_user_code(needs.modules(job)), [], []
    if code.missing and not brings_packages:
        raise UsageError(
            f"there is no module {min(code.missing)!r} to send to the workers",
            "Run from its folder, or name its package with --requirements_file or --extra_package after "
            "`--`.",
        )
    if not image:
        requires, known = wheels.requirements({"gcs", *needs.extras(job)}), wheels.requirements({"all"})
        imported = {canonicalize_name(name) for name in code.libraries} - {"apache-beam"}
        requires |= {name: known[name] for name in imported if name in known}
        staged.append(wheels.rollbeam_wheel(folder, requires.values()))
        # Not installed by name unasked: one from a private registry could be a stranger's on the public one.
        if (others := sorted(imported - known.keys())) and not brings_packages:
            warnings.append(
                f"the job's code imports {', '.join(wheels.pinned(name) or name for name in others)}, "
                "which the workers may lack. List them in a file, and add --requirements_file to "
                f"{option('beam_args')}."
            )
    if code.files:
        staged.append(wheels.write_wheel(folder, "rollbeam_job_modules", "0", code.files))
    # Ours go first, so that a later package that requires Rollbeam finds it installed.
    setup.extra_packages = [*map(str, staged), *(setup.extra_packages or ())] or None
    return warnings


@contextlib.contextmanager
def plain_errors() -> Iterator[None]:
    """Turns a missing library, a refusal and a failed job into our own errors."""
    require("google.cloud.dataflow_v1beta3", extra="gcs", purpose="--runner=DataflowRunner")
    from apache_beam.runners.dataflow.dataflow_runner import DataflowRuntimeException
    from google.api_core.exceptions import GoogleAPIError
    from google.auth.exceptions import GoogleAuthError

    try:
        yield
    except DataflowRuntimeException as error:
        # The service's message is a worker's whole traceback, which ends with the cause.
        cause = without_secrets(str(error).strip().splitlines()[-1])
        raise RollbeamError(f"the Dataflow job did not finish ({cause})", "See the job's log.") from error
    except (GoogleAPIError, GoogleAuthError) as error:
        raise RollbeamError(
            f"Google Cloud refused the job ({without_secrets(describe(error))})",
            "Check the credentials, the project and the account's roles.",
        ) from error
