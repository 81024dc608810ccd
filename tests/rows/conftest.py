import pytest

from tests.pretending import give_traits


@pytest.fixture
def queued(monkeypatch):
    """The CPU is taken for a device from which nothing may be read. Its gradients are then padded."""
    give_traits(monkeypatch, has_queue=True)


@pytest.fixture
def as_on_device(device, request):
    """`device`, where a host model also takes the host code's branches of the device that it stands for."""
    if request.node.callspec.params["device"].endswith("-model"):
        request.getfixturevalue("queued")
    return device


@pytest.fixture
def reference(monkeypatch):
    monkeypatch.setenv("ENGRAM_BACKEND", "reference")
