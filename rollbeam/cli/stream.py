"""The options of the streaming job, which has a template but no command."""

import re
from typing import Annotated, Any

from rollbeam.cli import options as opt
from rollbeam.cli.commands import POLICY_HELP
from rollbeam.cli.groups import Keywords, with_group, write_options
from rollbeam.cli.options import argument, option
from rollbeam.errors import UsageError


@with_group("writing", write_options)
def stream_job(
    *,
    subscription: Annotated[str, argument("SUBSCRIPTION", "projects/PROJECT/subscriptions/NAME.")],
    dataset: Annotated[str, argument("DATASET", "A new or existing dataset.")],
    dead_letters: Annotated[str, option("--dead-letters", "FOLDER", "For events that cannot be used.")],
    spaces: Annotated[str | None, option("--spaces", "ENV", "Take the spaces from this environment.")] = None,
    episode_timeout: Annotated[
        str, option("--episode-timeout", "AGE", "How long to wait for an episode's next step.")
    ] = "10m",
    max_file_seconds: Annotated[
        float, option("--max-file-seconds", "N", "Start a new file after this many seconds.")
    ] = 300,
    policies: Annotated[
        list[str] | None, option("--policy", "SPEC", f"To evaluate in each window: {POLICY_HELP}")
    ] = None,
    gamma: Annotated[float, option("--gamma", "G", "The discount.")] = 1.0,
    window: Annotated[str, option("--window", "AGE", "The length of an evaluation's window.")] = "1h",
    results: Annotated[str | None, option("--results", "FOLDER", "For each window's evaluation.")] = None,
    writing: Keywords,
    storage: opt.Storage = None,
) -> Any:
    from rollbeam.io.storage import Location
    from rollbeam.io.write_options import WriteOptions
    from rollbeam.pipelines.options import seconds
    from rollbeam.transforms.stream_job import StreamJob

    if not re.fullmatch(r"projects/[^/]+/subscriptions/[^/]+", subscription):
        raise UsageError(
            f"the subscription is {subscription!r}", "Write projects/PROJECT/subscriptions/NAME."
        )
    storage_options = opt.json_object(storage, "storage_options")
    return StreamJob(
        subscription,
        Location.of(dataset, storage_options),
        WriteOptions.create(**writing),
        Location.of(dead_letters, storage_options),
        spaces=spaces,
        episode_timeout=seconds(episode_timeout),
        max_file_seconds=max_file_seconds,
        policies=tuple(policies or ()),
        gamma=gamma,
        window_seconds=seconds(window),
        results=None if results is None else Location.of(results, storage_options),
    )
