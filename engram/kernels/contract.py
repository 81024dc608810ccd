"""The terms in which a kernel says what it is built for and called with.

A contract is one class. Its annotated fields are the *spec*, which is fixed at build time. Its other attributes are
what a launch passes: an `Operand` for each tensor, and `INT`, `STRIDE` or `FLOAT` for each scalar.

- The *compute dtype* is fp32, or fp64 when an activation is fp64 (CPU only).
- Strides and offsets count an operand's elements from `tensor.data_ptr()`, need 64 bits, and may be zero. The last axis
  always has stride 1. A tensor that has no strides is contiguous. Nothing is aligned beyond its element size.
- Outputs arrive uninitialised. There is always at least one item of work.
"""

import enum
from collections import namedtuple
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple

import torch


def compute_dtype(*dtypes: torch.dtype) -> torch.dtype:
    return torch.float64 if torch.float64 in dtypes else torch.float32


def kernel_dtype(real: torch.dtype, *weights: torch.Tensor) -> torch.dtype:
    """The one dtype in which a kernel takes its weights: their own, if they agree and their compute dtype is `real`."""
    dtype, *others = {each.dtype for each in weights}
    return dtype if not others and compute_dtype(dtype) is real else real


class Access(enum.Enum):
    READ = enum.auto()
    WRITE = enum.auto()
    UPDATE = enum.auto()  # read, then written


class Scalar(enum.Enum):
    INT = enum.auto()
    STRIDE = enum.auto()  # an int that moves a vector's address
    FLOAT = enum.auto()


READ, WRITE, UPDATE = Access
INT, STRIDE, FLOAT = Scalar


@dataclass(frozen=True)
class Operand:
    """A tensor, and the scalars that follow from it. All of those are zero if a launch passes `None` for it."""

    dtype: Any  # a `torch.dtype`, or the name of the spec's attribute that holds one
    access: Access = READ
    vectors: bool = False  # a GPU moves it 16 bytes at a time, which needs an aligned address
    # The operand `x` with the stride "outer" has the scalar `x_outer`. They are those of the tensor's first axes,
    # unless a launch passes the tuple `(tensor, *strides)`.
    strides: tuple[str, ...] = ()
    # The scalar that says whether it is there: how many of the operand's elements make one of the tensor's.
    flag: str | None = None


class Grid(NamedTuple):
    """The work of one launch, which a back end shares out."""

    items: int  # that workers can do apart
    item_size: int  # in elements
    workers: int | None = None  # `None` leaves the count to the back end
    idle_workers_write: bool = False  # each has a partial sum to fill, even with no items


@dataclass(frozen=True)
class Spec:
    # The named tuples that a kernel is called with.
    Tensors: ClassVar[Any]
    Scalars: ClassVar[Any]
    scalar_kinds: ClassVar[dict[str, Scalar]]
    _operands: ClassVar[dict[str, Operand]]
    _implying: ClassVar[list[tuple[str, list[str], str | None, int]]]

    def __init_subclass__(cls) -> None:
        members = {name: each for base in reversed(cls.__mro__) for name, each in vars(base).items()}
        cls._operands = {name: each for name, each in members.items() if isinstance(each, Operand)}
        cls.scalar_kinds = {name: each for name, each in members.items() if isinstance(each, Scalar)}
        cls._implying = []
        for name, each in cls._operands.items():
            strides = [f"{name}_{axis}" for axis in each.strides]
            cls.scalar_kinds |= dict.fromkeys(strides, STRIDE if each.vectors else INT)
            if each.flag:
                cls.scalar_kinds[each.flag] = INT
            if strides or each.flag:
                cls._implying.append((name, strides, each.flag, getattr(each.dtype, "itemsize", 0)))
        cls.Tensors = namedtuple("Tensors", cls._operands)  # type: ignore[misc]
        cls.Scalars = namedtuple("Scalars", cls.scalar_kinds)  # type: ignore[misc]

    def grid(self, s: Any) -> Grid:
        raise NotImplementedError

    def operands(self) -> dict[str, Operand]:
        """Each of the tensors, in order, with its actual dtype."""
        return {
            name: replace(each, dtype=getattr(self, each.dtype)) if isinstance(each.dtype, str) else each
            for name, each in self._operands.items()
        }

    def arguments(self, given: dict[str, Any]) -> tuple[Any, Any]:
        """The `Tensors` and `Scalars` of a launch, from a value for each of the contract's attributes."""
        for name, strides, flag, itemsize in self._implying:
            tensor = given[name]
            if type(tensor) is tuple:
                given[name], *steps = tensor
                given.update(zip(strides, steps, strict=True))
                tensor, strides = given[name], []
            elements = 0 if tensor is None else tensor.itemsize // itemsize if itemsize else 1
            for axis, stride in enumerate(strides):
                given[stride] = elements and elements * tensor.stride(axis)
            if flag:
                given[flag] = elements
        return self.Tensors(*map(given.pop, self._operands)), self.Scalars(**given)
