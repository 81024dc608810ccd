"""What `engram check` tries. A trial returns its largest error as a share of the bound, or raises."""

import contextlib
import copy
import dataclasses
import os
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from engram import Engram, EngramConfig
from engram.dispatch import first_use, selection, settings
from engram.distributed import shard_table
from engram.kernels.backends import devices
from engram.kernels.backends.interface import Kernel
from engram.kernels.contract import Spec
from engram.kernels.declaration import Sizes
from engram.kernels.registry import declaration_of
from engram.offload import to_host
from engram.optim import RowAdam, Sinkhorn, clip_grad_norm_

Results = dict[str, Tensor]
Step = Callable[[], Results]

# Relative L2 error of a whole step, which rounds many times. The kernels' own trials are stricter.
_TOLERANCE = {torch.bfloat16: 2e-2, torch.float16: 3e-3, torch.float32: 1e-4, torch.float64: 1e-10}
_LENGTH, _VOCAB = 80, 12  # so few ids that rows repeat
_BUSY_WIDTH = 4096
# Steps as large as the table. With a small `eps`, a gradient near zero would decide the sign of a whole step.
OPTIMIZERS: dict[str, Callable[..., Any]] = {
    "AdamW": partial(torch.optim.AdamW, lr=0.5, eps=0.1),
    "RowAdam": partial(RowAdam, lr=0.5, eps=0.1),
    "row-wise RowAdam": partial(RowAdam, lr=0.5, eps=0.1, row_wise=True),
    "Sinkhorn": partial(Sinkhorn, lr=2.0),
}


class MismatchError(Exception):
    pass


@contextlib.contextmanager
def on_backend(mode: str) -> Iterator[None]:
    before, os.environ["ENGRAM_BACKEND"] = settings.backend(), mode
    try:
        yield
    finally:
        os.environ["ENGRAM_BACKEND"] = before


def kernel(spec: Spec, device: torch.device) -> float:
    # Where a contract says how a sum is rounded, the reference must round too.
    exact = None if getattr(spec, "rounds", False) else _in_fp64(spec)
    return first_use.verify(spec, selection.find(spec, device), device, exact)


def _in_fp64(spec: Spec) -> Kernel:
    """The reference on wider copies of the tensors' whole storages, so that their strides and overlaps hold."""
    floats = [name for name, each in vars(spec).items() if isinstance(each, torch.dtype) and each.is_floating_point]
    wide_spec = dataclasses.replace(spec, **dict.fromkeys(floats, torch.float64))

    def run(tensors: Any, scalars: Any) -> None:
        storages: dict[int, tuple[Tensor, Tensor]] = {}
        wide = {}
        for (name, operand), tensor in zip(spec.operands().items(), tensors, strict=True):
            if tensor is not None and operand.dtype.is_floating_point and tensor.is_floating_point():
                whole = tensor.new_empty(0).set_(tensor.untyped_storage())
                _, copied = storages.setdefault(whole.data_ptr(), (whole, whole.double()))
                wide[name] = copied.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
        declaration_of(spec).reference_kernel(wide_spec)(tensors._replace(**wide), scalars)
        for whole, copied in storages.values():
            whole.copy_(copied)

    return run


def whole_steps(sizes: Sizes, device: torch.device) -> list[tuple[str, Callable[[], float]]]:
    trial, gate_alone = partial(_compare, sizes, device), partial(_compare, sizes._replace(kernel_size=0), device)
    steps = {f"training with {name}": partial(_training, name) for name in OPTIMIZERS} | {"serving": _serving}
    jobs = {name: partial(trial, step) for name, step in steps.items()}
    if sizes.kernel_size:
        jobs["training without the convolution"] = partial(gate_alone, steps["training with RowAdam"])
        jobs["serving without the convolution"] = partial(gate_alone, _serving)
    if devices.traits(device).has_queue:
        for name in "training with RowAdam", "training with Sinkhorn", "serving":
            jobs[f"{name}, replayed"] = partial(trial, steps[name], _replayed)
            jobs[f"{name}, on a second stream"] = partial(trial, steps[name], _on_a_second_stream)
    if devices.traits(device).reads_pinned_memory:
        jobs["serving from a pinned table"] = partial(trial, _serving, place=to_host)
        jobs["serving from a pinned table, replayed"] = partial(trial, _serving, _replayed, to_host)
    return list(jobs.items())


def sharded(sizes: Sizes, device: torch.device, group: Any) -> float:
    """Each rank has one sequence of the batch."""
    mesh = DeviceMesh.from_group(group, device.type)
    (layer, x, ids), own = problem(sizes, mesh.size(), _LENGTH), slice(mesh.get_local_rank(), mesh.get_local_rank() + 1)
    want = _exact(partial(_training, "RowAdam"), layer, x, ids)
    layer = shard_table(layer.to(device), mesh)
    got: Any = _twice(_training("RowAdam", layer, x[own].to(device), ids[own].to(device)), x)
    got = {"output": got["output"], "norm": got["norm"], "table": got["table"].full_tensor()}
    return _largest_error(sizes, got, want | {"output": want["output"][own]})


def problem(
    sizes: Sizes, batch: int, length: int, vocab: int = _VOCAB, rows: int = 101
) -> tuple[Engram, Tensor, Tensor]:
    """The gate's slope is unbounded near a score of zero, so the streams and the keys both lean one way."""
    torch.manual_seed(0)
    streams, width = sizes.hc_mult, sizes.hidden_size
    shape = {"max_ngram": max(sizes.dilation, 2), "conv_kernel_size": sizes.kernel_size, "rows_per_head": rows}
    options: dict[str, Any] = shape | {"heads_per_ngram": 1, "head_dim": 256, "sparse": True, "bias": True}
    layer: Any = Engram(EngramConfig(width, vocab, streams, **options), 1)
    with torch.no_grad():
        layer.table.weight.uniform_(-1, 1)
        layer.projection.weight.normal_(std=layer.projection.weight.shape[1] ** -0.5 / 4)
        layer.projection.bias.fill_(1)
        layer.gate.weight_hidden.uniform_(width**-0.5, 2 * width**-0.5)
        if layer.conv is not None:
            layer.conv.weight.normal_(std=0.5)
    x = torch.rand(batch, length, streams, width, dtype=sizes.dtype) + 0.25
    return layer.to(sizes.kv_dtype), x, torch.randint(vocab, (batch, length))


def _training(optimizer: str, layer: Engram, x: Tensor, ids: Tensor) -> Step:
    layer.table.sparse = optimizer != "AdamW"
    table, mask = layer.table.weight, ids != 3
    stepper, grad_out, x = OPTIMIZERS[optimizer]([table]), (x.roll(1, -1) - 0.5) / len(x), x.detach().requires_grad_()

    def step() -> Results:
        layer.zero_grad()
        x.grad = None
        out = layer(x, ids, token_mask=mask)
        out.backward(grad_out)
        norm = clip_grad_norm_([table], 10.0)
        stepper.step()
        leaves = {"x": x, **dict(layer.named_parameters())}
        grads: Any = {f"grad {name}": each.grad for name, each in leaves.items() if each is not table}
        return {"output": out.detach(), **grads, "norm": norm, "table": table.detach()}

    return step


def _serving(layer: Engram, x: Tensor, ids: Tensor) -> Step:
    """A prompt, padding and one token. Then two drafts, which are accepted in part."""
    pool, x, ids = layer.requires_grad_(False).new_pool(3, max_draft=3), x[0], ids[0]
    lists = [2, -1, 0], [0, _LENGTH - 4, _LENGTH - 2, _LENGTH - 1], [0, 3, 3, 5], [2, 0, 1]
    slots, edges, draft_edges, accepted = (torch.tensor(each, device=x.device) for each in lists)

    def step() -> Results:
        layer.prefetch(ids, pool=pool, slots=slots, cu_seqlens=edges)
        out = layer.step(x, ids, pool, slots, edges)
        drafts = layer.step(x[:5], ids[:5], pool, slots, draft_edges, commit=False)
        pool.commit(slots, accepted)
        return {"output": out, "output of the drafts": drafts}

    return step


def _twice(step: Step, x: Tensor) -> Results:
    """The second step depends on what the first left. The next two functions take the same steps."""
    step()
    return step()


@contextlib.contextmanager
def _second_stream(device: torch.device) -> Iterator[Any]:
    module = torch.get_device_module(device)
    stream = module.Stream(device)
    module.synchronize()
    with module.stream(stream):
        yield stream
    module.synchronize()


def _on_a_second_stream(step: Step, x: Tensor) -> Results:
    """A kernel that went to another stream would overtake the products, and find `x` empty."""
    with _second_stream(x.device):
        step()
        kept, busy = x.clone(), x.new_zeros(_BUSY_WIDTH, _BUSY_WIDTH, dtype=torch.float32)
        x.zero_()
        torch.linalg.matrix_power(busy, 2**60)
        x.copy_(kept)
        return step()


def _replayed(step: Step, x: Tensor) -> Results:
    module = torch.get_device_module(x.device)
    with _second_stream(x.device) as stream:
        step()
    graph = getattr(module, f"{x.device.type.upper()}Graph")()
    with module.graph(graph, stream=stream):
        results = step()
    graph.replay()
    return results


def _exact(make: Callable[..., Step], layer: Engram, x: Tensor, ids: Tensor) -> Results:
    with on_backend("reference"):
        return _twice(make(copy.deepcopy(layer).double(), x.double(), ids), x)


def _compare(
    sizes: Sizes, device: torch.device, make: Any, run: Any = _twice, place: Any = lambda layer: layer
) -> float:
    layer, x, ids = problem(sizes, 2, _LENGTH)
    want, x = _exact(make, layer, x, ids), x.to(device)
    return _largest_error(sizes, run(make(place(layer).to(device), x, ids.to(device)), x), want)


def _largest_error(sizes: Sizes, got: Results, want: Results) -> float:
    bound = max(_TOLERANCE[sizes.dtype], _TOLERANCE[sizes.kv_dtype])
    errors = {name: float((each.cpu().double() - want[name]).norm() / want[name].norm()) for name, each in got.items()}
    if wrong := [f"{name} by {error:.1e}" for name, error in errors.items() if not error <= bound]:
        raise MismatchError(f"off by more than {bound}: {', '.join(wrong)}")
    return max(errors.values()) / bound
