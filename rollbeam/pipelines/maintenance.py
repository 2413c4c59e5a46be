"""`rollbeam.verify` and `rollbeam.clean`, which look after a dataset."""

from rollbeam.io.dataset.maintenance import clean as clean_staging
from rollbeam.io.dataset.maintenance import verify as verify_dataset
from rollbeam.io.dataset.metadata import Json
from rollbeam.io.storage.location import Location, PathLike, StorageOptions
from rollbeam.pipelines.options import Age, seconds
from rollbeam.recording.spool import publish_abandoned
from rollbeam.report.console import Progress, log_warnings
from rollbeam.report.summaries import cleaning, verification


def verify(dataset: PathLike, *, storage_options: StorageOptions = None) -> Json:
    """Check every file of a dataset against its log, and every episode for gaps and repeats.

    Args:
        dataset: A local path or a URL.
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
        found = verify_dataset(root, on_file)
    return log_warnings(verification(root, found))


def clean(dataset: PathLike, *, older_than: Age = "24h", storage_options: StorageOptions = None) -> Json:
    """Remove the files that failed runs left in a dataset's staging folder.

    Args:
        dataset: A local path or a cloud URL.
        older_than: Younger files stay, so make it longer than your longest job. Give seconds, a timedelta,
            or text such as "12h".
        storage_options: For the store's fsspec client.

    Returns:
        What `rollbeam clean --json` prints.
    """
    root, age = Location.of(dataset, storage_options), seconds(older_than)
    root.check_writable()
    recovered = publish_abandoned(root)
    return cleaning(root, *clean_staging(root, age), recovered)
