"""What `inspect_memory` finds, and how that is shown."""

import dataclasses
import html
from typing import NamedTuple

QUANTILES = 0.05, 0.5, 0.95
_TOO_MANY_COLLIDE = 0.1
_SHUT, _NEGLIGIBLE = 0.02, 1e-3


class Ngram(NamedTuple):
    ids: tuple[int, ...]
    text: str | None  # with a tokenizer
    times: int  # that it occurred
    added: float  # its mean size, over the stream's


class Token(NamedTuple):
    text: str  # its id, without a tokenizer
    gate: float  # the mean over the streams
    added: float


@dataclasses.dataclass(frozen=True)
class LayerReport:
    """Over the unmasked tokens. A bare `EngramGate` has only the first three fields."""

    tokens: int
    gate_quantiles: dict[float, float]
    added: float  # the root mean square of what is added, over the stream's
    rows_read: float | None = None  # a share of the table
    colliding: float | None = None  # the share of n-grams that collide in every head, for the order with the most
    suggested_rows_per_head: int | None = None
    is_as_drawn: bool | None = None  # whether the rows that were read can't be told from new ones
    top_ngrams: list[Ngram] = dataclasses.field(default_factory=list)  # by the sum of what they add
    passage: list[Token] = dataclasses.field(default_factory=list)  # the start of the first sequence

    def advice(self) -> list[str]:
        found = []
        if self.added == 0:
            found.append("It adds nothing, like a new layer. Train it, and check that its weights are not frozen.")
        elif self.is_as_drawn:
            found.append(
                "Its table is still as it was drawn. Train with engram.optim.create_optimizer, which steps it."
            )
        elif self.gate_quantiles[QUANTILES[-1]] < _SHUT or self.added < _NEGLIGIBLE:
            found.append("It adds next to nothing. Raise the learning rate, or move it to an earlier block.")
        if self.colliding is not None and self.colliding > _TOO_MANY_COLLIDE:
            found.append(
                f"{self.colliding:.0%} of the n-grams share their rows in every head. "
                f"Try rows_per_head={self.suggested_rows_per_head} or more."
            )
        return found


@dataclasses.dataclass(frozen=True)
class MemoryReport:
    """Print it, or read its fields."""

    loss: float
    loss_without: float
    layers: dict[str, LayerReport]  # those that ran, by their names in the model

    def advice(self) -> list[str]:
        """What to do about each bad figure. A healthy memory has none."""
        found = [f"{name or 'model'}: {each}" for name, layer in self.layers.items() for each in layer.advice()]
        if not self.loss < self.loss_without and any(layer.added for layer in self.layers.values()):
            found.append("The memory doesn't lower this loss. On held-out text, stop earlier or train on more text.")
        return found

    def __str__(self) -> str:
        rows = [["layer", "gate: 5% 50% 95%", "added / stream", "rows read", "colliding"]]
        for name, layer in self.layers.items():
            shares = ["" if each is None else f"{each:.1%}" for each in (layer.rows_read, layer.colliding)]
            gates = " ".join(f"{each:.2f}" for each in layer.gate_quantiles.values())
            rows.append([name or "model", gates, f"{layer.added:.3f}", *shares])
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = [f"loss {self.loss:.4f} with the memory, {self.loss_without:.4f} without\n"]
        lines += ["  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]).rstrip() for row in rows]
        for name, layer in self.layers.items():
            if shown := [repr(each.ids if each.text is None else each.text) for each in layer.top_ngrams[:6]]:
                lines.append(f"\n{name or 'model'} adds most for {', '.join(shown)}")
        return "\n".join([*lines, "", *(self.advice() or ["Nothing to mend."])])

    def _repr_html_(self) -> str:
        parts = [f"<pre>{html.escape(str(self))}</pre>"]
        for name, layer in ((name, layer) for name, layer in self.layers.items() if layer.passage):
            most = max(token.added for token in layer.passage) or 1
            spans = (
                f'<span title="adds {token.added:.3f}, gate {token.gate:.2f}" '
                f'style="background:rgba(255,140,0,{0.8 * token.added / most:.2f})">{html.escape(token.text)}</span>'
                for token in layer.passage
            )
            parts.append(f'<p>What {html.escape(name or "model")} adds:</p><pre style="white-space:pre-wrap">')
            parts.append(f"{''.join(spans)}</pre>")
        return "".join(parts)
