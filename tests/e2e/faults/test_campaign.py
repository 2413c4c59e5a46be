"""Seeded fault schedules. CI runs a slice of each kind; `make test-faults` runs them all."""

import itertools
import random
import time

import pytest

import rollbeam as rb
from rollbeam.io.dataset.log import CommitLog
from rollbeam.io.storage.location import Location
from tests.e2e.faults.faulty_run import Plan
from tests.e2e.faults.harness import Command, Run, convert_job, failed_clearly, play, record_command, start
from tests.support.cli import stored_rows
from tests.support.replay import assert_replays


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    found = {"convert": convert_job(tmp_path_factory.mktemp("source"))}
    for seed in range(4):
        command, folder = record_command(seed), tmp_path_factory.mktemp("reference")
        rb.record(*command.arguments, folder, **command.options)
        assert_replays(stored_rows(folder), CommitLog(Location.of(folder)).read(1).origin)
        found[f"record{seed or ''}"] = command._replace(expected=stored_rows(folder))
    return found


def sigkill(job, store, rng, graph):
    running = start(job, store, graph=graph, pause=0.002)
    running.started.wait()
    time.sleep(rng.random() * (0.15 + 0.6 * graph + 0.6 * bool(store.proxy)))
    running.process.kill()
    return running.result().status is None


def server_faults(job, store, rng, graph):
    kinds, rate, injected = (
        rng.choice([[500], [503], ["timeout"], ["lost_reply"], None]),
        rng.choice([0.03, 0.15]),
        [],
    )

    def fault(method, path):
        if rng.random() > rate or injected.count("timeout") > 1:
            return None
        injected.append(rng.choice(kinds or [500, 503, "lost_reply"]))
        return injected[-1]

    store.proxy.fault = fault
    result = start(job, store, graph=graph, timeout=2).result()
    assert result.status == 0, result.errors  # Passing faults are retried.
    return bool(injected)


def outage(job, store, rng, graph):
    """Every request fails from some point on, the first of them perhaps after it took effect."""
    requests, onset, first = itertools.count(), rng.randrange(50), rng.choice([503, "lost_reply"])
    store.proxy.fault = lambda *_: None if (n := next(requests)) < onset else first if n == onset else 503
    return failed_clearly(start(job, store, graph=graph).result())


def kill_at_request(job, store, rng, graph):
    """Between the requests of one storage call too, such as the copy and delete of a move.

    The moves under way beside it each take effect or not, so any subset of a commit may be published.
    """
    writes, target = itertools.count(), rng.randrange(18)

    def fault(method, path):
        if method in ("GET", "HEAD") or (number := next(writes)) < target:
            return None
        if number == target:
            time.sleep(0.05)  # The other moves arrive meanwhile.
            running.process.kill()
        return rng.choice(["lost_reply", 500])

    running = start(job, store, graph=graph)
    store.proxy.fault = fault
    return running.result().status is None


def full_disk(job, store, rng, graph):
    plan = {"file_size_limit": rng.randrange(1, 4000)}
    if not store.proxy and rng.random() < 0.6:
        plan = {"disk_full_at": rng.randrange(25)}
    return failed_clearly(start(job, store, graph=graph, **plan).result())


def bundle_twice(job, store, rng, graph):
    twice = rng.choice(["in turn", "at once"])
    result = start(job, store, graph=graph, twice=twice, seed=rng.random(), pause=0.002).result()
    assert result.status == 0, result.errors
    return True


def clean_beside_slow_writer(job, store, rng, graph):
    writer = start(job, store, graph=graph, pause=0.01, seed=rng.random())
    cleaning = Plan(pause=0.005, seed=rng.random(), repeats=15)
    writer.started.wait()
    time.sleep(rng.random() * (bool(store.proxy) + 0.4 * graph))  # A cloud client or a graph starts slowly.
    Run(Command("clean", [], {"older_than": 0}), store, cleaning).result()
    failed_clearly(writer.result())
    commits = (store.location() / "_commits").files()
    return any(b'"command": "clean"' in entry.location.read_bytes() for entry in commits)


def writers(count):
    def schedule(chosen, store, rng, graph):
        # On a graph, every other writer stays local, so that the two executors race each other.
        runs = [
            start(chosen[n % len(chosen)], store, graph=graph and n % 2 == 0, pause=0.003, seed=rng.random())
            for n in range(count)
        ]
        victim = runs.pop() if rng.random() < 0.3 else None
        if victim:
            time.sleep(rng.random() * 0.3)
            victim.process.kill()
            victim.result()
        for result in [running.result() for running in runs]:
            assert result.status == 0, result.errors
        return True

    return schedule


# For each kind: the schedule, and how many seeds run on local disk and on each cloud store.
KINDS = {
    "sigkill": (sigkill, 170, 12),
    "server faults": (server_faults, 0, 24),
    "outage": (outage, 0, 12),
    "kill at request": (kill_at_request, 0, 20),
    "full disk": (full_disk, 120, 4),
    "bundle twice": (bundle_twice, 70, 6),
    "clean beside writer": (clean_beside_slow_writer, 60, 6),
    "two writers": (writers(2), 70, 6),
    "eight writers": (writers(8), 24, 2),
}
CLOUDS = ["s3", "gcs", "azure"]


def schedules():
    for number, (kind, (_, local, cloud)) in enumerate(KINDS.items()):
        for store in ["local", *CLOUDS]:
            quick = (
                2 if store == "local" else (not local or store == CLOUDS[number % 3]) and "eight" not in kind
            )
            for seed in range(local if store == "local" else cloud):
                marks = [pytest.mark.campaign] + [pytest.mark.faults] * (seed >= quick)
                yield pytest.param(store, kind, seed, marks=marks)


@pytest.mark.parametrize(("store", "kind", "seed"), list(schedules()), indirect=["store"])
def test_schedule(jobs, store, count, kind, seed):
    rng = random.Random(f"{kind} {seed}")
    chosen = [jobs["convert" if seed % 2 else "record"]]
    if "writers" in kind and seed % 4 == 0:
        chosen += [jobs[f"record{n}"] for n in range(1, 4 if "eight" in kind else 2)]
    subject = chosen if "writers" in kind else chosen[0]
    graph = seed % 3 == 1
    count(kind, play(store, chosen, lambda: KINDS[kind][0](subject, store, rng, graph), graph))


@pytest.mark.parametrize("store", ["local"], indirect=True)
@pytest.mark.parametrize("name", ["record", "convert"])
@pytest.mark.parametrize("graph", [False, True])
@pytest.mark.parametrize("stride", [17, pytest.param(1, marks=[pytest.mark.faults, pytest.mark.campaign])])
def test_a_crash_at_each_file_operation(jobs, store, count, name, graph, stride):
    moments = start(jobs[name], store, graph=graph).result().moments
    assert moments > 30
    for moment in range(0, moments, stride):
        fresh = store.fresh()
        result = play(
            fresh, [jobs[name]], start(jobs[name], fresh, graph=graph, crash_at=moment).result, graph
        )
        assert result.status is None
        count("crash at file operation")
