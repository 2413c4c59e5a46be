import pytest

from tests.support.peers import open_peer, peer_python


@pytest.fixture(scope="session")
def peer_command():
    return peer_python()


@pytest.fixture
def peer(peer_command):
    """`peer(script, *arguments)` runs one of scripts/ and returns the JSON object that it prints last."""
    with open_peer(peer_command) as run:
        yield run


@pytest.fixture
def lerobot_peer(monkeypatch):
    """`peer`, in LeRobot's own environment."""
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
    with open_peer(peer_python(".venv-lerobot")) as run:
        yield run


@pytest.fixture
def d3rlpy_peer():
    """`peer`, in d3rlpy's own environment."""
    with open_peer(peer_python(".venv-d3rlpy")) as run:
        yield run
