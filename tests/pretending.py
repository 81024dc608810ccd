"""Lets the CPU take another device's branches. What was decided for the real one is forgotten."""

import contextlib
from unittest.mock import patch

import torch

from engram.dispatch.op import bound_lists
from engram.kernels.backends import devices


def give_traits(monkeypatch, device_type="cpu", **traits):
    monkeypatch.setitem(devices.TRAITS, device_type, devices.traits(torch.device(device_type))._replace(**traits))
    bound_lists.clear()


@contextlib.contextmanager
def off_the_cpu():
    with patch.object(torch.Tensor, "is_cpu", False), patch.dict(bound_lists, clear=True):
        yield
