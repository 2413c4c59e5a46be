import os

from rollbeam.io.dataset.options import WriteOptions
from rollbeam.io.storage.location import Location
from rollbeam.pipelines.job import Monitor
from rollbeam.pipelines.write import Stager


def test_a_jobs_worker_puts_nothing_beside_the_dataset_that_a_kill_could_leave_there(tmp_path):
    os.utime(tmp_path, (0, 0))
    worker = Stager(Location.of(tmp_path / "data"), WriteOptions.create(), Monitor(), lambda *_: [])
    worker.process(None)
    assert tmp_path.stat().st_mtime == 0
