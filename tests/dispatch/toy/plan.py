import torch

from engram import validation
from tests.dispatch.toy.contract import ParabolaSpec


def check(x, factor):
    validation.check_exactly("x", x, x.device, torch.float32, x.shape[:1])


def plan(p, x, factor):
    y = p.like(x)  # the results first: a fake stops at `needs`
    if p.needs(x, spec := ParabolaSpec()):
        p.launch(spec, x=x, y=y, total=len(x), factor=factor)
    return y
