"""Launches a spec's kernel: the variant that a call's alignment allows, with the arguments in its own order."""

import operator
import threading
from collections.abc import Callable, Sequence
from ctypes import byref, c_void_p
from typing import Any

from engram.kernels.backends.cuda.binaries import Variant, program_of
from engram.kernels.backends.cuda.driver import Function, Module
from engram.kernels.backends.cuda.limits import VECTOR_BYTES
from engram.kernels.backends.interface import Kernel, Launch, NativeKernel
from engram.kernels.contract import FLOAT, STRIDE, Spec


def as_kernel(spec: Spec, variants: list[Variant], modules: list[Module], current_stream: Callable[[], int]) -> Kernel:
    gpu, operands, arguments_in_use = modules[0].gpu, spec.operands(), threading.Lock()
    formats = dict.fromkeys(operands, "Q")
    formats |= {name: "f" if kind is FLOAT else "q" for name, kind in spec.scalar_kinds.items()}
    formats["blocks"] = "q"  # an int32, which the driver reads from the slot's start
    strides = [name for name, kind in spec.scalar_kinds.items() if kind is STRIDE]
    vector_places = [place for place, operand in enumerate(operands.values()) if operand.vectors]

    def prepare(variant: Variant, module: Module) -> tuple[Function, Any]:
        """With what puts its arguments in order."""
        layout = "".join(formats[name] for name in variant.parameters)
        function = Function(module, variant.name, layout, variant.threads, variant.shared_bytes)
        return function, operator.itemgetter(*map(list(formats).index, variant.parameters))

    def allows(variant: Variant, scalars: Any) -> bool:
        return not any(getattr(scalars, name) % (variant.aligned_lanes or 1) for name in strides) and all(
            getattr(scalars, name) == value for name, value in variant.constants.items()
        )

    def bind(scalars: Any) -> Launch:
        fastest = prepared[max(place for place, variant in enumerate(variants) if allows(variant, scalars))]
        blocks = program_of(spec).blocks(spec, scalars, gpu.cores)

        def launch(addresses: Sequence[int]) -> None:
            address_bits = 0
            for place in vector_places:
                address_bits |= addresses[place]
            function, in_order = prepared[0] if address_bits % VECTOR_BYTES else fastest
            stream = current_stream()
            with arguments_in_use:
                function.set_arguments(*in_order((*addresses, *scalars, blocks)))
                gpu.check(gpu.driver.cuCtxPushCurrent_v2(gpu.context))  # see `Gpu.call`
                result = gpu.driver.cuLaunchKernel(
                    function.handle, blocks, *function.shape, stream, function.pointers, None
                )
                gpu.driver.cuCtxPopCurrent_v2(byref(c_void_p()))
            gpu.check(result)

        return launch

    prepared = list(map(prepare, variants, modules))
    return NativeKernel(bind)
