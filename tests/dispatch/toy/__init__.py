"""The op that docs/architecture.md adds, step by step. A real one's `functional.py` lies in `engram/functional/`."""

import torch

from engram.kernels.declaration import Declaration
from tests.dispatch.toy import plan, reference
from tests.dispatch.toy.contract import ParabolaSpec


def _sample(spec, draw):
    return [plan.plan(draw, draw.strided(draw.floats(torch.float32, 100), axis=0), 3.0)]


PARABOLA = Declaration("parabola", ParabolaSpec, reference.kernel, _sample, lambda sizes: [ParabolaSpec()])
PARABOLA.cpu("parabola")
