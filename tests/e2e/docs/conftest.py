import contextlib
import socket

import pytest

pytest.register_assert_rewrite("tests.e2e.docs.outcomes", "tests.e2e.docs.pages", "tests.e2e.docs.scratch")


@pytest.fixture
def scratch(tmp_path, monkeypatch, request):
    """A `Scratch` in the working folder, from which nothing can reach another machine."""
    from apache_beam.runners.direct.direct_runner import SwitchingDirectRunner

    from tests.e2e.docs.scratch import Scratch

    def on_loopback(function, host_of):
        def guarded(*arguments, **keywords):
            if (host := host_of(*arguments)) not in ("127.0.0.1", None):
                pytest.fail(f"an example tried to reach {host}")
            return function(*arguments, **keywords)

        return guarded

    connect = on_loopback(socket.socket.connect, lambda _, to: to[0] if isinstance(to, tuple) else None)
    monkeypatch.setattr(socket.socket, "connect", connect)
    monkeypatch.setattr(socket, "getaddrinfo", on_loopback(socket.getaddrinfo, lambda host, *_: host))
    monkeypatch.setattr(SwitchingDirectRunner, "run_pipeline", lambda *_: pytest.fail("it would fetch Prism"))
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)  # As the installed command does.
    with contextlib.ExitStack() as closing:
        yield Scratch(tmp_path, request, closing)
