#!/usr/bin/env python3
"""Builds and launches Rollbeam's Flex Templates. It needs gcloud, and no Python package."""

import argparse
import itertools
import json
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

HERE = Path(__file__).resolve().parent
TEMPLATES = ("record", "convert", "evaluate", "stream")
_NOT_COPIED = shutil.ignore_patterns(".*", "__pycache__")


def _matching(pattern: str, example: str) -> Callable[[str], str]:
    def check(text: str) -> str:
        if not re.fullmatch(pattern, text):
            raise argparse.ArgumentTypeError(f"{text!r} will not do. Write it like {example}.")
        return text

    return check


def _parser() -> argparse.ArgumentParser:
    folder = _matching(r"gs://[^/\s]+(/.*)?", "gs://BUCKET/FOLDER")
    # Cloud Build and the Dockerfile would expand a $ in the image's name or in the extras.
    image = _matching(
        r"[a-z0-9][a-z0-9._-]*(/[a-z0-9._-]+)+", "HOST/PROJECT/REPOSITORY/rollbeam, with no tag"
    )
    extras = _matching(r"[a-z0-9]+(,[a-z0-9]+)*", "formats,onnx,report")
    account = _matching(r"[\w.-]+@[\w.-]+", "NAME@PROJECT.iam.gserviceaccount.com")
    index = _matching(r"https://[\w./-]+", "https://HOST/PATH")
    job_name = _matching(r"[a-z]([-a-z0-9]{0,1022}[a-z0-9])?", "nightly-convert")
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("action", choices=("build", "launch"))
    parser.add_argument("template", choices=TEMPLATES)
    parser.add_argument("parameters", nargs="*", metavar="NAME=VALUE", help="launch: see its metadata.json")
    parser.add_argument("--project", required=True)
    parser.add_argument("--region", required=True)
    parser.add_argument("--folder", required=True, type=folder, help="for TEMPLATE.json and temporary files")
    group = parser.add_argument_group("build")
    group.add_argument("--image", type=image, help="the image's name; each build adds a tag")
    group.add_argument("--extras", type=extras, help="Rollbeam's extras besides gcs")
    group.add_argument("--module", type=Path, action="append", default=[], help="your own file or package")
    group.add_argument("--requirements", type=Path, help="a file of further packages")
    group.add_argument("--build-account", type=account, help="the service account that builds the image")
    group.add_argument("--torch-index", type=index, help="PyTorch's index of CPU builds, for the learn extra")
    group = parser.add_argument_group("launch")
    group.add_argument("--job-name", type=job_name, help="rollbeam-TEMPLATE by default")
    group.add_argument("--service-account-email")
    group.add_argument("--max-workers", type=int)
    group.add_argument("--worker-machine-type")
    group.add_argument("--subnetwork")
    return parser


def _gcloud(given: argparse.Namespace, *arguments: str) -> None:
    program = shutil.which("gcloud")
    if program is None:
        sys.exit("Error: gcloud is not on PATH. Install the Google Cloud CLI.")
    if status := subprocess.run([program, *arguments, f"--project={given.project}"]).returncode:
        sys.exit(status)


def _copy(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    if source.is_dir():
        shutil.copytree(source, target, ignore=_NOT_COPIED, dirs_exist_ok=True)
    else:
        shutil.copy(source, target)


def build(given: argparse.Namespace) -> None:
    # A fresh tag, so that a running job's new workers never get other code than its first ones.
    image = f"{given.image}:{given.template}-{time.strftime('%Y%m%dT%H%M%SZ', time.gmtime())}"
    values = {
        "TEMPLATE": given.template,
        "IMAGE": image,
        "EXTRAS": given.extras,
        "TORCH_INDEX": given.torch_index,
    }
    arguments = [f"--build-arg={name}={value}" for name, value in values.items() if value]
    step = ["build", "--file=templates/Dockerfile", f"--tag={image}", *arguments, "."]
    plan: dict[str, object] = {
        "steps": [{"name": "gcr.io/cloud-builders/docker", "args": step}],
        "images": [image],
    }
    if given.build_account:  # Cloud Build keeps such a build's log only where it is told to.
        plan["serviceAccount"] = f"projects/{given.project}/serviceAccounts/{given.build_account}"
        plan["options"] = {"logging": "CLOUD_LOGGING_ONLY"}
    if "learn" in (given.extras or "") and not given.torch_index:
        print("Warning: without --torch-index, the image gets several GB of CUDA libraries.", file=sys.stderr)
    with tempfile.TemporaryDirectory(prefix="rollbeam-") as folder:
        # Only what the Dockerfile copies is uploaded, and no data or key that lies beside it.
        context, config = Path(folder, "context"), Path(folder, "build.json")
        ours = [f"templates/{name}" for name in ("Dockerfile", "own", given.template)]
        for name in ("pyproject.toml", "constraints.txt", "README.md", "LICENSE", "rollbeam", *ours):
            _copy(HERE.parent / name, context / name)
        for module in given.module:
            _copy(module, context / "templates/own" / module.absolute().name)
        if given.requirements:
            _copy(given.requirements, context / "templates/own/requirements.txt")
        config.write_text(json.dumps(plan))
        _gcloud(given, "builds", "submit", str(context), f"--config={config}", f"--region={given.region}")
    metadata = f"--metadata-file={HERE / given.template / 'metadata.json'}"
    spec = f"{given.folder}/{given.template}.json"
    _gcloud(
        given,
        "dataflow",
        "flex-template",
        "build",
        spec,
        f"--image={image}",
        "--sdk-language=PYTHON",
        metadata,
    )


def launch(given: argparse.Namespace) -> None:
    # gcloud splits the list at commas unless it starts with ^DELIMITER^.
    delimiters = (f"<{number}>" for number in itertools.count())
    delimiter = next(each for each in delimiters if not any(each in text for text in given.parameters))
    names = ("region", "service_account_email", "max_workers", "worker_machine_type", "subnetwork")
    _gcloud(
        given,
        *("dataflow", "flex-template", "run", given.job_name or f"rollbeam-{given.template}"),
        f"--template-file-gcs-location={given.folder}/{given.template}.json",
        f"--temp-location={given.folder}/tmp",
        f"--staging-location={given.folder}/staging",
        f"--parameters=^{delimiter}^{delimiter.join(given.parameters)}",
        *(f"--{name.replace('_', '-')}={value}" for name in names if (value := getattr(given, name))),
    )


def _problem(given: argparse.Namespace) -> str | None:
    if given.action == "build":
        for path in filter(None, (*given.module, given.requirements)):
            if not path.exists():
                return f"{path}: there is no such file or folder. Check the path."
        for path in given.module:
            if not path.absolute().name.removesuffix(".py").isidentifier():
                return f"{path}: Python cannot import this name. Give a .py file or a package's folder."
        if given.parameters:
            return "parameters are given at launch. Leave them out here."
        return None if given.image else "build needs --image."
    for name in ("image", "extras", "module", "requirements", "build_account", "torch_index"):
        if getattr(given, name):
            return f"--{name.replace('_', '-')} is among the options that belong to build. Leave it out here."
    listed = json.loads((HERE / given.template / "metadata.json").read_text())["parameters"]
    known, names = [each["name"] for each in listed], [text.partition("=")[0] for text in given.parameters]
    for name, text in zip(names, given.parameters, strict=True):
        if name == text or name not in (
            *known,
            "sdk_container_image",
            "disk_size_gb",
            "ft_launch_timeout_secs",
        ):
            return (
                f"{name!r} is not a parameter with a value. Write NAME=VALUE with one of {', '.join(known)}."
            )
        if names.count(name) > 1:
            return f"{name} is given twice. Give it once, and a list as a JSON array."
    missing = [each["name"] for each in listed if not each["isOptional"] and each["name"] not in names]
    return f"the {given.template} template needs {' and '.join(missing)}." if missing else None


def main() -> None:
    parser = _parser()
    given = parser.parse_intermixed_args()
    given.folder = given.folder.rstrip("/")
    if problem := _problem(given):
        parser.error(problem)
    (build if given.action == "build" else launch)(given)


if __name__ == "__main__":
    main()
