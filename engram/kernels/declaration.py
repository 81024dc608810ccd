"""All that the rest of the package knows of a kernel. An op's folder declares its own, and `registry` imports them."""

import pkgutil
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from engram.kernels.contract import Spec, compute_dtype
from engram.kernels.samples import Samples


class Sizes(NamedTuple):
    """What an ahead-of-time build is told of a model."""

    hidden_size: int
    hc_mult: int
    dtype: torch.dtype
    kv_dtype: torch.dtype
    kernel_size: int  # 0: no convolution
    dilation: int

    def streams(self) -> tuple[int, int, torch.dtype, torch.dtype]:
        """The fields of a `StreamsSpec`."""
        return self.hidden_size, self.hc_mult, self.dtype, self.kv_dtype

    def weight_dtypes(self) -> list[torch.dtype]:
        """Weights are kept in fp32, or in either activation's dtype."""
        real = compute_dtype(self.dtype, self.kv_dtype)
        return [real] if real is torch.float64 else list(dict.fromkeys((real, self.dtype, self.kv_dtype)))

    def table_and_sum_dtypes(self) -> list[tuple[torch.dtype, torch.dtype]]:
        """A table has an activation's dtype, or fp32 under autocast. Its sums have the same, or are unrounded."""
        tables = compute_dtype(self.dtype, self.kv_dtype), self.dtype, self.kv_dtype
        return list(dict.fromkeys((table, sums) for table in tables for sums in (table, compute_dtype(table))))


@dataclass(frozen=True)
class Program:
    """A TileLang program, by name: a warm start must not import TileLang."""

    entry: str  # "module:function"

    def resolve(self) -> Callable[..., Any]:
        return pkgutil.resolve_name(self.entry)


@dataclass(frozen=True)
class CpuProgram(Program):
    """Traced as `entry(spec, a)`. `a` has the contract's tensors and scalars, `worker`, `workers` and `scratch`."""

    # Parameters that take a field of the spec at run time, so that one build serves all of that field's values.
    late: Mapping[str, str] = field(default_factory=dict)
    scratch_bytes: Callable[[Any], int] = lambda spec: 0  # for each thread


@dataclass(frozen=True)
class CudaProgram(Program):
    """Traced as `entry(spec, aligned, args)`. `args` has the contract's tensors and scalars, and `blocks`."""

    blocks: Callable[[Any, Any, int], int]  # of a launch, from the spec, the scalars and the number of SMs
    # The elements in a vector, if the spec has a second variant for calls whose addresses and strides align them.
    aligned_lanes: Callable[[Any], int | None] = lambda spec: None
    # Scalars that a third, aligned variant takes as constants, so that the usual call pays nothing for options.
    # Each is a number, or the name of an attribute of the spec.
    usual: Mapping[str, int | str] = field(default_factory=dict)


@dataclass(frozen=True)
class Declaration:
    """Making one adds it to `DECLARATIONS`. Its methods then name its programs, as "function" or "file:function"."""

    name: str
    spec: type[Spec]  # the contract
    # Does the kernel's work in PyTorch, from the spec, the tensors and the scalars.
    reference: Callable[[Any, Any, Any], None]
    # Launches the kernel on inputs that it draws, and returns what must agree with the reference.
    run_sample: Callable[[Any, Samples], Iterable[Tensor]]
    specs_for: Callable[[Sizes], Iterable[Spec]]  # all that a model of these sizes may ask for
    # Raises where PyTorch's own operations can't be trusted with the reference's work.
    check_reference: Callable[[torch.device], None] = lambda device: None
    programs: dict[str, Program] = field(default_factory=dict)  # by back end. One that is left out runs the reference.

    def __post_init__(self) -> None:
        DECLARATIONS[self.spec] = self

    def cpu(self, function: str, *options: Any) -> None:
        self.programs["cpu"] = CpuProgram(self._entry("cpu", function), *options)

    def cuda(self, function: str, *options: Any) -> None:
        self.programs["cuda"] = CudaProgram(self._entry("cuda", function), *options)

    def ascend(self, function: str) -> None:
        self.programs["ascend"] = Program(self._entry("ascend", function))

    def reference_kernel(self, spec: Spec) -> Callable[[Any, Any], None]:
        def kernel(tensors: Any, scalars: Any) -> None:
            with torch.no_grad():
                self.reference(spec, tensors, scalars)

        return kernel

    def _entry(self, backend: str, function: str) -> str:
        """In the back end's file or folder, beside the contract."""
        return f"{self.spec.__module__.rpartition('.')[0]}.{backend}{'.' if ':' in function else ':'}{function}"


DECLARATIONS: dict[type[Spec], Declaration] = {}
