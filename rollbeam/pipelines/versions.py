"""`rollbeam.history`, `delete` and `restore`: a dataset's versions, and the changes that make new ones."""

from rollbeam.episodes.expressions.predicate import Where
from rollbeam.errors import UsageError, option
from rollbeam.io.dataset import deletion, restoring
from rollbeam.io.dataset.log import CommitLog, Version, open_log, parse_version
from rollbeam.io.dataset.metadata import Json, LogState
from rollbeam.io.storage.location import Location, PathLike, StorageOptions
from rollbeam.report.console import Progress, confirm, log_warnings
from rollbeam.report.maintenance import deletion_plan, restoring_plan, version_json


def history(dataset: PathLike, *, storage_options: StorageOptions = None) -> Json:
    """List the versions of a dataset that are kept, oldest first.

    Args:
        dataset: A local path or a URL.
        storage_options: For the store's fsspec client.

    Returns:
        What `rollbeam history --json` prints.
    """
    log = open_log(Location.of(dataset, storage_options))
    state, versions = LogState(), list[Json]()
    for number, commit in log.commits(1, log.state.version):
        if number > state.version + 1:  # `clean` is removing those before it.
            versions.clear()
        state.apply(commit)
        versions.append(version_json(commit, state))
    return {"path": log.root.url, "version": state.version, "versions": versions, "warnings": []}


def _open_to_change(dataset: PathLike, storage_options: StorageOptions, yes: bool) -> CommitLog:
    if not isinstance(yes, bool):
        raise UsageError(f"{option('yes')} is {yes!r}", "Give True or False.")
    root = Location.of(dataset, storage_options)
    root.check_writable()
    return open_log(root)


def delete(
    dataset: PathLike, where: str, *, yes: bool = False, storage_options: StorageOptions = None
) -> Json:
    """Remove the whole episodes that meet a condition, as a new version.

    Later rows with their ids are left out. Their bytes stay in earlier versions until `rollbeam.clean`
    removes those.

    Args:
        dataset: A local path or a cloud URL.
        where: The condition, such as `user = 'alice'` (docs/selecting.md).
        yes: Go ahead without asking. Otherwise it asks in a terminal or a notebook, and elsewhere refuses.
        storage_options: For the store's fsspec client.

    Returns:
        What `rollbeam delete --json` prints.
    """
    condition, log = Where.parse(where), _open_to_change(dataset, storage_options, yes)
    found, done = deletion.select(log, condition), 0
    confirm(deletion_plan(log.root, log.state, found), yes=yes, changes=bool(found.steps))

    def advance(files: int) -> None:
        nonlocal done
        done += files

    with Progress() as progress:
        progress.begin("files", None, lambda: done)
        gone = deletion.delete(log, condition, found.ids, advance)
    warnings = [] if found.steps else [condition.none_selected]
    version = log.state.rewrites[-1].version if gone.steps else log.state.version
    counts = {"episodes": gone.episodes, "steps": gone.steps}
    return log_warnings({"path": log.root.url, "version": version, **counts, "warnings": warnings})


def restore(
    dataset: PathLike, version: Version, *, yes: bool = False, storage_options: StorageOptions = None
) -> Json:
    """Make a dataset as it was at an earlier version, as a new version.

    What was converted or recorded since then can be converted or recorded anew.

    Args:
        dataset: A local path or a cloud URL.
        version: A number from `rollbeam.history`, or a time. Version 0 is the empty dataset.
        yes: As for `rollbeam.delete`.
        storage_options: For the store's fsspec client.

    Returns:
        What `rollbeam restore --json` prints.
    """
    if (wanted := parse_version(version)) is None:
        raise UsageError("no version is given", "Choose one that `rollbeam history` lists.")
    log = _open_to_change(dataset, storage_options, yes)
    earlier = log.at(wanted)
    restored, totals = earlier.state.version, earlier.state.totals

    def ask(state: LogState) -> None:
        confirm(restoring_plan(log.root, state, earlier.state), yes=yes, changes=state.version != restored)

    changed = restoring.restore(log, earlier, ask)
    return {
        "path": log.root.url,
        "version": log.state.rewrites[-1].version if changed else log.state.version,
        "restored": restored,
        "changed": changed,
        "episodes": totals.episodes,
        "steps": totals.steps,
        "warnings": [],
    }
