"""`rollbeam.verify` and `rollbeam.clean`, which look after a dataset."""

from rollbeam.io.dataset.cleaning import clean as clean_dataset
from rollbeam.io.dataset.log import Version, parse_version
from rollbeam.io.dataset.metadata import Json
from rollbeam.io.dataset.verification import verify as verify_dataset
from rollbeam.io.storage.location import Location, PathLike, StorageOptions
from rollbeam.pipelines.options import Age, seconds
from rollbeam.recording.spool import publish_abandoned
from rollbeam.report.console import Progress, log_warnings
from rollbeam.report.maintenance import cleaning, verification


def verify(dataset: PathLike, *, version: Version = None, storage_options: StorageOptions = None) -> Json:
    """Read and decode every file of a dataset, and check every episode for repeats and gaps.

    Args:
        dataset: A local path or a URL.
        version: A commit's number or a time, and by default the latest.
        storage_options: For the store's fsspec client.

    Returns:
        What `rollbeam verify --json` prints. Damage raises no error: `ok` is then false, and `problems`
        lists it.
    """
    root, checked = Location.of(dataset, storage_options), 0

    def on_file(done: int, total: int) -> None:
        nonlocal checked
        checked = done + 1
        if not done:
            progress.begin("files", total, lambda: checked)

    with Progress() as progress:
        found = verify_dataset(root, parse_version(version), on_file)
    return log_warnings(verification(root, found))


def clean(
    dataset: PathLike,
    *,
    older_than: Age = "24h",
    keep_versions: Age = "7d",
    storage_options: StorageOptions = None,
) -> Json:
    """Remove the files that failed runs left in a dataset, and those of its old versions.

    Args:
        dataset: A local path or a cloud URL.
        older_than: Failed runs' younger files stay, so make it longer than your longest job. Give seconds,
            a timedelta, or text such as "12h".
        keep_versions: A version stays for this long after `compact`, `delete` or `restore` has replaced it.
        storage_options: For the store's fsspec client.

    Returns:
        What `rollbeam clean --json` prints.
    """
    root, ages = Location.of(dataset, storage_options), (seconds(older_than), seconds(keep_versions))
    root.check_writable()
    recovered = publish_abandoned(root)
    return log_warnings(cleaning(root, clean_dataset(root, *ages), recovered))
