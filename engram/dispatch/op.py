"""From an op's plan to all the ways of calling it: its bound lists, its custom op and fake, and the choice of route.

A call passes two tuples: the tensors, where `None` is an absent one, and the options, which are hashable. The plan, the
check and the formula get them in that order, and a parameter that is annotated with a named tuple takes as many as that
has fields. A plan that is annotated to return a named tuple gives one on every route. The plan's parameters that have
defaults are *hints*, which only eager calls pass.
"""

import contextlib
import dataclasses
import inspect
import os
import re
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

from engram import torch_private
from engram.dispatch import routing, selection
from engram.dispatch.routing import Route
from engram.kernels.backends import devices
from engram.kernels.backends.interface import KernelUnavailableError
from engram.kernels.contract import Spec
from engram.kernels.plan import Plan
from engram.kernels.recording import Recording

Row = tuple[Any, ...]

MOST_LISTS = 2048
# A layout that comes only once, as a prompt's length may, is not worth a list.
CALLS_BEFORE_RECORDING = 1
# By all that a plan may depend on: its list, or until there is one, how often it has been called.
bound_lists: dict[Row, Any] = {}

# For a function that is a plan in some calls, and in the others ordinary code between ops. It launches nothing itself.
ROUTED = Plan(torch.device("meta"), selection.find)


def at_once(device: torch.device) -> Plan:
    """For work whose sizes or numbers change with each call, so that no list would be used again."""
    return Plan(device, selection.find)


class Planned:
    """A plan for eager calls. With `keep`, a layout that comes again replays a list, with no check and no planning."""

    def __init__(self, plan: Callable[..., Any], check: Callable[..., Any] | None = None, keep: bool = True) -> None:
        self.plan, self.check, self._keep = plan, check, keep
        _, *parameters = inspect.signature(plan).parameters.values()
        kinds = [each.annotation for each in parameters if each.default is each.empty]
        self._groups = [(kind, len(kind._fields)) if hasattr(kind, "_fields") else (None, 1) for kind in kinds]

    def run(self, tensors: Row, options: Row = (), owner: Any = None) -> Any:
        """The plan's results. `owner` is its `p.owner`."""
        if not self._keep:
            return self.apply(at_once(self._device(tensors, options)), tensors, options)
        try:
            layouts = [None if t is None else (t.shape, t.stride(), t.dtype, t.device) for t in tensors]
            key = self, options, os.environ.get("ENGRAM_BACKEND"), *devices.backends.values(), *layouts
            known = bound_lists.get(key, 0)
        except (AttributeError, RuntimeError, TypeError):  # no dense tensor, or no option: the check says so better
            self._checked(tensors, options)
            raise
        if type(known) is not int:
            return known(tensors, owner)
        if len(bound_lists) >= MOST_LISTS:
            bound_lists.clear()
        device = self._device(tensors, options)
        # No kernel can be loaded during a capture, so the reference may stand in for this call alone.
        if known < CALLS_BEFORE_RECORDING or selection.is_capturing(device):
            bound_lists[key] = known + 1
            return self.apply(Plan(device, selection.find, owner), tensors, options)
        replay = bound_lists[key] = self._record(device, tensors, options)
        return replay(tensors, owner)

    def _record(self, device: torch.device, tensors: Row, options: Row) -> Callable[..., Any]:
        recording = Recording(device, selection.find, tensors)
        with recording.guard:
            results = self.apply(recording, recording.inputs, options)
        return recording.finish(results)

    def apply(self, p: Plan, tensors: Sequence[Any], options: Row) -> Any:
        arguments, hints = self._checked(tensors, options)
        return self.plan(p, *arguments, *hints)

    def _checked(self, tensors: Sequence[Any], options: Row) -> tuple[list[Any], Row]:
        arguments, hints = self._grouped(tensors, options)
        if self.check is not None:
            self.check(*arguments)
        return arguments, hints

    def _grouped(self, tensors: Sequence[Any], options: Row) -> tuple[list[Any], Row]:
        """The plan's arguments, and its hints."""
        row, arguments = (*tensors, *options), []
        for kind, count in self._groups:
            arguments.append(row[0] if kind is None else kind._make(row[:count]))
            row = row[count:]
        return arguments, row

    def _device(self, tensors: Row, options: Row) -> torch.device:
        for tensor in tensors:
            if isinstance(tensor, Tensor):
                return tensor.device
        self._checked(tensors, options)
        raise TypeError("an op needs a tensor, but got none")


class Op(Planned):
    """A plan that tracers see as the custom op `engram::<name>`.

    Args:
        schema: `name(arguments) -> results`. Once released it never changes, because exported programs hold it.
        formula: the same in differentiable PyTorch, for `Route.REFERENCE`. Without one, that route takes the custom op.
        optional: some results may be `None`, which the custom op gives as a tensor of the shape `[0]`.
    """

    _function: Any = None  # the `autograd.Function` of eager calls. It takes each tensor, and then the options.

    def __init__(
        self,
        schema: str,
        plan: Callable[..., Any],
        check: Callable[..., Any],
        formula: Callable[..., Any] | None = None,
        *,
        keep: bool = True,
        optional: bool = False,
    ) -> None:
        super().__init__(plan, check, keep)
        self._formula, self._optional = formula, optional
        returned = inspect.signature(plan).return_annotation
        self._named: Any = returned if hasattr(returned, "_fields") else None
        self._name, signature = schema.split("(", 1)
        self._kinds = [each.split()[0] for each in signature.split(") -> ")[0].split(", ")]
        self._places = _places_in_row(self._kinds)
        written = re.findall(r"!\)\?? (\w+)", signature)
        self.custom = torch.library.custom_op(
            f"engram::{self._name}", self._for_dispatcher(self.run), mutates_args=written, schema=f"({signature}"
        )
        self.custom.register_fake(self._for_dispatcher(self._fake))

    def __call__(self, tensors: Row, options: Row = (), *hints: Any, route: Route | None = None) -> Any:
        if route is None:
            route = routing.choose(*tensors)
        if route is Route.EAGER:
            if self._function is None or not routing.needs_grad(*tensors):
                return self.run(tensors, options + hints)
            results = torch_private.apply_function(self._function, *tensors, options)
            return results if self._named is None else tuple.__new__(self._named, results)
        arguments, _ = self._checked(tensors, options)
        if route is Route.REFERENCE and self._formula is not None:
            results = self._formula(*arguments)
        else:
            row = [*tensors, *options]
            results = self.custom(*[row[each] if type(each) is int else row[slice(*each)] for each in self._places])
            if self._optional:
                results = tuple([None if each.dim() == 1 and each.shape[0] == 0 else each for each in results])
        return results if self._named is None else self._named(*results)

    def differentiable(self, save: Callable[[Any, Row, Row, Any], None], backward: Callable[..., Row]) -> None:
        """Give the op a gradient, in eager calls and in traced ones.

        Args:
            save: `save(ctx, tensors, options, results)` keeps in `ctx` what `backward` needs.
            backward: `backward(ctx, *gradients)` gives the tensors' gradients. Any last `None`s may be left out.
        """
        if self._places != list(range(len(self._places))):
            raise ValueError(f"a differentiable op's schema must list single tensors first, but got {self._kinds}")

        # Taking `ctx` here is three times cheaper than a separate `setup_context`.
        def forward(ctx: Any, *arguments: Any) -> Any:
            tensors, options = arguments[:-1], arguments[-1]
            save(ctx, tensors, options, results := self.run(tensors, options))
            return results

        def for_each_argument(ctx: Any, *gradients: Any) -> Row:
            found, needed = backward(ctx, *gradients), ctx.needs_input_grad
            return *found, *(None,) * (len(needed) - len(found))

        def set_up(ctx: Any, inputs: Row, output: Any) -> None:
            save(ctx, *self.split(inputs), output if self._named is None else self._named(*output))

        methods = {"forward": staticmethod(forward), "backward": staticmethod(for_each_argument)}
        self._function = type(self._name.title().replace("_", ""), (torch.autograd.Function,), methods)
        self.custom.register_autograd(for_each_argument, setup_context=set_up)

    def within(self, p: Plan, tensors: Row, options: Row) -> Any:
        """As a step of a larger plan, whose launches it joins. Under `ROUTED` it takes its own route."""
        return self(tensors, options) if p is ROUTED else self.apply(p, tensors, options)

    def sharded(self, rule: Callable[..., Any]) -> None:
        """Decorate DTensor's rule, which takes the module `torch.distributed.tensor` and then what the check does.

        It yields each way to place the results, with the way to place the tensors.
        """

        def strategies(*arguments: Any) -> list[Any]:
            tensors, options = self.split(arguments)
            unplaced = [None] * len(options)
            return [
                (results, [None if t is None else each for t, each in zip(tensors, placed, strict=True)] + unplaced)
                for results, placed in rule(torch.distributed.tensor, *self._grouped(tensors, options)[0])
            ]

        routing.sharding_rules.append((getattr(torch.ops.engram, self._name).default, strategies))

    def split(self, arguments: Sequence[Any]) -> tuple[Row, Row]:
        """The tensors and the options among the custom op's arguments."""
        tensors: list[Any] = []
        options: list[Any] = []
        for kind, each in zip(self._kinds, arguments, strict=True):
            if kind.startswith("Tensor"):
                tensors += each if kind == "Tensor[]" else [each]
            else:
                options.append(tuple(each) if kind.endswith("[]") else each)
        return tuple(tensors), tuple(options)

    def _fake(self, tensors: Row, options: Row) -> Any:
        return self.apply(_Fake(next(each for each in tensors if each is not None)), tensors, options)

    def _for_dispatcher(self, run: Callable[[Row, Row], Any]) -> Callable[..., Any]:
        def call(*arguments: Any) -> Any:
            results = run(*self.split(arguments))
            if not isinstance(results, tuple):
                return results
            return tuple(arguments[0].new_empty(0) if each is None else each for each in results)

        return call


def _places_in_row(kinds: list[str]) -> list[Any]:
    """Where each of a schema's arguments lies in the tensors followed by the options. One may be a list of tensors."""
    order = sorted(range(len(kinds)), key=lambda i: not kinds[i].startswith("Tensor"))
    listed = order.index(kinds.index("Tensor[]")) if "Tensor[]" in kinds else len(kinds)
    places = [*range(listed), (listed, listed + 1 - len(kinds)), *range(listed + 1 - len(kinds), 0)]
    return [places[order.index(i)] for i in range(len(kinds))]


class _Fake(Plan):
    """Gives a plan's results, for sizes that may be symbolic."""

    def __init__(self, like: Tensor) -> None:
        super().__init__(like.device, selection.find)
        self._like = like

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        return self._like.new_empty(shape, dtype=dtype)

    def call(self, function: Callable[..., Any], *arguments: Any, gives: Any = ()) -> Any:
        results = [self.empty(*each) for each in gives]
        return results[0] if len(results) == 1 else results

    def needs(self, work: Tensor, *specs: Spec) -> bool:
        """No kernel can be checked during a capture, so where a graph's first run is one, they are loaded now."""
        if devices.traits(self.device).captures_first_run and torch_private.is_making_a_graph():
            for spec in specs:
                sizes = {name: torch_private.hint(value) for name, value in vars(spec).items()}
                # A new thread is outside the tracer's modes, so the check's tensors are real. The real call reports
                # any failure.
                with ThreadPoolExecutor(1) as thread, contextlib.suppress(KernelUnavailableError):
                    thread.submit(self._find, dataclasses.replace(spec, **sizes), self.device).result()
        return False
