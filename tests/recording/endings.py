"""Programs that record and then end in some way: `python -m tests.recording.endings NAME DATASET`."""

import atexit
import concurrent.futures
import multiprocessing
import os
import signal
import sys
import threading
import time
import warnings

import rollbeam as rb
from rollbeam.errors import StorageError
from rollbeam.io.storage.location import Location
from tests.recording.reference import Counter, play, until


def route_uploads(path, through):
    real = Location.upload

    def upload(self, file):
        return through(real, self, file) if self.url.startswith(path) else real(self, file)

    Location.upload = upload


def exit_with_a_pooled_client(path):
    route_uploads(path, lambda *call: concurrent.futures.ThreadPoolExecutor().submit(*call).result())
    play(rb.RecordEpisodes(Counter(), path), 30)


def exit_with_a_failed_store(path):
    def fail(*_):
        raise StorageError("the store is down.")

    route_uploads(path, fail)
    play(rb.RecordEpisodes(Counter(), path), 30)


def exit_before_a_recording_thread(path):
    def child():
        play(env, 10)
        threading.Thread(target=lambda: (threading.main_thread().join(), play(env, 20))).start()

    env = rb.RecordEpisodes(Counter(), path)
    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    process.join()


def record_in_an_exit_handler(path):
    env = rb.RecordEpisodes(Counter(), path)
    atexit.register(play, env, 20)
    play(env, 10)


def interrupt(path):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    play(rb.RecordEpisodes(Counter(), path), 30)
    os.kill(os.getpid(), signal.SIGINT)
    time.sleep(60)


def kill_with_a_stuck_store_and_a_living_child(path):
    uploading = threading.Event()
    route_uploads(path, lambda *_: (uploading.set(), time.sleep(60)))
    env = rb.RecordEpisodes(Counter(length=99), path, max_file_seconds=0.1)
    play(env, 10)
    uploading.wait()
    play(env, 20, reset=False)
    until(lambda: env._recorder.background._saved_rows == 30)
    warnings.filterwarnings(
        "ignore", "This process .* is multi-threaded"
    )  # As Python 3.12 says of this fork.
    if not os.fork():
        os.close(1)
        os.close(2)
        sys.stdin.read()
        os._exit(0)
    os.kill(os.getpid(), signal.SIGKILL)


def work(env, start, done=None):
    env.unwrapped.count = start
    play(env, 10, reset=False)
    if done is not None:
        done.set()
        time.sleep(60)


def children(path, method):
    """The parent is in mid-episode when it starts one child that returns and one that it terminates."""
    context = multiprocessing.get_context(method)
    env, done = rb.RecordEpisodes(Counter(), path), context.Event()
    play(env, 5)
    context.Process(target=work, args=(env, 10)).start()
    context.Process(target=work, args=(env, 20, done), daemon=True).start()
    play(env, 5, reset=False)
    done.wait()


def fork(path):
    children(path, "fork")


def spawn(path):
    children(path, "spawn")


def bare_fork_with_a_file_open(path):
    from rollbeam.io.dataset import writer

    writer.ROW_GROUP_BYTES = 400
    env = rb.RecordEpisodes(Counter(), path)
    play(env, 20)
    until(
        lambda: any(
            name.endswith(".partial") for *_, names in os.walk(os.path.dirname(path)) for name in names
        )
    )
    if not os.fork():
        work(env, 20)
        sys.exit()
    os.wait()


def keep_the_users_handler(path):
    def child():
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(7))
        work(env, 20, done)

    context = multiprocessing.get_context("fork")
    env, done = rb.RecordEpisodes(Counter(), path), context.Event()
    play(env, 20)
    process = context.Process(target=child)
    process.start()
    done.wait()
    process.terminate()
    process.join()
    assert process.exitcode == 7


def terminate(path):
    play(rb.RecordEpisodes(Counter(), path), 30)
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(60)


def terminate_with_a_handler_that_ends_at_once(path):
    signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
    terminate(path)


def terminate_with_handlers_that_go_on(path):
    called = []
    signal.signal(signal.SIGTERM, lambda *_: called.append("earlier"))
    play(env := rb.RecordEpisodes(Counter(), path), 10)
    ours = signal.signal(signal.SIGTERM, lambda *given: (ours(*given), called.append("later")))
    signal.raise_signal(signal.SIGTERM)
    assert called == ["earlier", "later"] and env.stats.rows_written == 10
    play(env, 20, reset=False)


def restore_the_handler(path):
    with rb.RecordEpisodes(Counter(), path) as env:
        play(env, 30)
    assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL


if __name__ == "__main__":
    globals()[sys.argv[1]](sys.argv[2])
