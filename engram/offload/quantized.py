"""A frozen table that stays in a quantised format, beside its layer or in host memory."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from engram.functional.embedding import on_huge_pages
from engram.functional.lookup import decode_rows
from engram.kernels.lookup.formats import FORMATS, Encoded, Format
from engram.kernels.lookup.reference import select_rows
from engram.modules.table import NOT_STORED, Stored, Table
from engram.offload.pinned import PinnableTable
from engram.torch_private import is_plain


class QuantizedTable(Table):
    """Its buffers are the parts of `Encoded`, and it has no `weight`. `dtype` is what they are decoded to."""

    codes: Tensor
    scales: Tensor | None
    factor: Tensor | None

    def __init__(self, kind: Format, rows: int, width: int, dtype: torch.dtype, device: Any) -> None:
        kind.check_width(width)
        super().__init__(rows, width, device="meta")
        self.register_parameter("weight", None)
        self.format, self.dtype = kind.name, dtype
        for name in Encoded._fields:
            self.register_buffer(name, None)
        for name, (held, shape) in kind.parts(rows, width).items():
            self.register_buffer(name, on_huge_pages(torch.empty(shape, dtype=held, device=device)))

    @property
    def encoded(self) -> Encoded:
        return Encoded(self.codes, self.scales, self.factor)

    def reset_parameters(self) -> None:
        """To zeros: drawing a table that can't learn would be of no use."""
        for buffer in self.buffers():
            buffer.zero_()

    def forward(self, rows: Tensor) -> Tensor:
        values = decode_rows(select_rows(self.encoded, rows.flatten()), self.dtype)
        return values.view(*rows.shape, self.embedding_dim)

    def stored(self, device: torch.device) -> Stored:
        if not is_plain(self, QuantizedTable):
            return NOT_STORED
        return Stored(self.codes, self.scales, False, self.factor, self.dtype)

    def on_host(self) -> "QuantizedHostTable":
        host = QuantizedHostTable(FORMATS[self.format], self.num_embeddings, self.embedding_dim, self.dtype, "meta")
        for name, buffer in self.named_buffers():
            host.register_buffer(name, buffer if buffer.is_meta else buffer.cpu())
        return host.train(self.training)

    def extra_repr(self) -> str:
        return f"{self.num_embeddings}, {self.embedding_dim}, {self.format}"

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "QuantizedTable":
        """A cast changes what the rows are decoded to, and not how they are stored."""
        goal = destination(fn, self.dtype, self.codes.device)
        self.dtype, device = goal.dtype, self._device_for(goal.device)

        def move(tensor: Tensor) -> Tensor:
            if tensor.is_meta:
                return on_huge_pages(torch.empty_like(tensor, device=device))
            keeps_all = destination(fn, tensor.dtype, tensor.device).dtype is tensor.dtype and device == goal.device
            return fn(tensor) if keeps_all else tensor.to(device)

        super()._apply(move, recurse)
        return self

    def _device_for(self, wanted: torch.device) -> torch.device:
        return wanted

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *arguments: Any, **options: Any) -> None:
        for name, own in self.named_buffers():
            if isinstance(given := state_dict.get(prefix + name), Tensor) and given.dtype is not own.dtype:
                raise ValueError(
                    f"{prefix}{name} must be {own.dtype}, but got {given.dtype}. Either it is not in {self.format}, "
                    "or it was cast or averaged: do that before quantize_table."
                )
        super()._load_from_state_dict(state_dict, prefix, *arguments, **options)


class QuantizedHostTable(PinnableTable, QuantizedTable):
    def parts(self) -> list[Tensor]:
        return [each for each in self.encoded if each is not None]

    def as_stored(self, parts: list[Tensor]) -> Stored:
        codes, scales, factor = self._encoded(parts)
        return Stored(codes, scales, False, factor, self.dtype)

    def read(self, rows: Tensor) -> list[Tensor]:
        codes, scales, factor = select_rows(self.encoded, rows)
        return [each for each in (codes, scales, None if factor is None else factor.clone()) if each is not None]

    def decode(self, stored: list[Tensor]) -> Tensor:
        return decode_rows(self._encoded(stored), self.dtype)

    def still_holds(self, rows: Tensor, stored: list[Tensor]) -> bool:
        return all(map(torch.equal, self.read(rows), stored))

    def _encoded(self, parts: list[Tensor]) -> Encoded:
        return Encoded(parts[0], None if self.scales is None else parts[1], None if self.factor is None else parts[-1])

    def _device_for(self, wanted: torch.device) -> torch.device:
        return wanted if wanted.type == "meta" and self.codes.is_meta else torch.device("cpu")


def destination(fn: Callable[[Tensor], Tensor], dtype: torch.dtype, device: torch.device) -> Tensor:
    """An empty tensor shows where a module's `_apply` leads, without sending a table there."""
    return fn(torch.empty(0, dtype=dtype, device=device))
