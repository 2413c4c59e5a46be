"""Results as HTML pages that stand alone. The modules below need the `report` extra; this one does not."""

from rollbeam.errors import UsageError, option, require
from rollbeam.io.storage.location import Location, StorageOptions

PAGE_MODULES = ("jinja2", "matplotlib", "PIL")


def report_location(path: str, storage_options: StorageOptions) -> Location:
    """Checked before any work is done. A report replaces what is there, so data must not have its name."""
    target = Location.of(path, storage_options)
    target.check_writable()
    if not target.name.lower().endswith((".html", ".htm")):
        raise UsageError(
            "a report is one HTML file",
            "Give a name that ends in .html.",
            place=f"{option('report')} {target}",
        )
    for module in PAGE_MODULES:
        require(module, extra="report", purpose=option("report"))
    return target
