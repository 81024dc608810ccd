"""Every private PyTorch API that the package uses, so that a new release of torch has one place to break."""

import contextlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.utils._python_dispatch import _disable_current_modes, is_in_torch_dispatch_mode

_Function = TypeVar("_Function", bound=Callable[..., Any])

# The library that links PyTorch's OpenMP runtime.
LIBRARY = torch._C.__file__
CXX11_ABI = torch._C._GLIBCXX_USE_CXX11_ABI

without_dispatch_modes = _disable_current_modes
without_transforms = torch._C._DisableFuncTorch
is_batched_gradient = torch._C._functorch.is_legacy_batchedtensor


def is_transformed() -> bool:
    """Whether a `torch.func` transform or forward-mode AD is active."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def is_intercepted() -> bool:
    """Whether a dispatch mode or `torch.jit.trace` is watching the ops."""
    return bool(torch._C._len_torch_dispatch_stack()) or is_in_torch_dispatch_mode() or torch._C._is_tracing()


def is_watched() -> bool:
    """Either of the last two, in one call."""
    if torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0:
        return True
    return bool(torch._C._len_torch_dispatch_stack()) or is_in_torch_dispatch_mode() or torch._C._is_tracing()


def apply_function(function: Any, *arguments: Any) -> Any:
    """`function.apply`, for an `autograd.Function` with no `setup_context`, where no transform is active."""
    unwrapped = list(arguments)
    for i, each in enumerate(arguments):
        if type(each) is Tensor:  # it may have outlived its transform
            unwrapped[i] = torch._C._functorch.unwrap_if_dead(each)
    return super(torch.autograd.Function, function).apply(*unwrapped)


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def will_accumulate(leaf: Tensor) -> bool:
    """False under `torch.autograd.grad`, or a `backward(inputs=...)` that leaves this tensor out."""
    try:
        return torch._C._will_engine_execute_node(torch.autograd.graph.get_gradient_edge(leaf).node)
    except RuntimeError:  # how the engine says that `torch.autograd.grad` is capturing this leaf
        return False


def is_zero_without_memory(tensor: Tensor) -> bool:
    return tensor._is_zerotensor()


def version(tensor: Tensor) -> int | None:
    """How often the tensor was written in place. An inference tensor doesn't count."""
    return None if tensor.is_inference() else tensor._version


def storage_of_allocator(address: int) -> torch.UntypedStorage:
    """An empty CPU storage, which grows through the `c10::Allocator` at `address`."""
    return torch.UntypedStorage(0, allocator=address)


def sparse_parts(tensor: Tensor) -> tuple[Tensor, Tensor]:
    """A sparse tensor's own indices and values, coalesced or not."""
    return tensor._indices(), tensor._values()


def constant_when_compiling(function: _Function) -> _Function:
    """`torch.compiler.assume_constant_result`, without its second of importing Dynamo."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


@constant_when_compiling  # so that it really runs: in torch 2.10, Dynamo takes the public function to be always true
def is_exporting() -> bool:
    return torch.compiler.is_exporting()


def is_making_a_graph() -> bool:
    """For an op's fake. In torch 2.10, `is_compiling` is false there."""
    return torch.compiler.is_compiling() or torch._guards.TracingContext.try_get() is not None


def hint(size: Any) -> Any:
    """The value of a symbolic size in the call being traced. Unlike `int`, this adds no guard."""
    if not isinstance(size, torch.SymInt):
        return size
    return 1 if size.node.hint is None else size.node.hint


def is_compiled(module: nn.Module) -> bool:
    return isinstance(module, torch._dynamo.OptimizedModule)


def current_cuda_stream(index: int) -> int:
    """As Inductor does: `torch.cuda.current_stream` builds an object, which takes longer than a launch."""
    return torch._C._cuda_getCurrentRawStream(index)


def has_avx512_bf16() -> bool:
    return torch.cpu._is_avx512_bf16_supported()


def has_fast_cpu_products(dtype: torch.dtype) -> bool:
    """Whether oneDNN multiplies matrices of this 16-bit dtype on this CPU."""
    if not torch.backends.mkldnn.is_available():
        return False
    if dtype is torch.bfloat16:
        return torch.ops.mkldnn._is_mkldnn_bf16_supported()
    return torch.ops.mkldnn._is_mkldnn_fp16_supported()


def hooks_before(module: nn.Module) -> Iterable[Callable[..., Any]]:
    return module._forward_pre_hooks.values()


def remove_hooks(module: nn.Module, is_unwanted: Callable[[Any], bool]) -> None:
    """Without their handles, which a pickle may not hold."""
    for hooks in (module._forward_pre_hooks, module._forward_hooks, module._state_dict_pre_hooks):
        for key in [key for key, hook in hooks.items() if is_unwanted(hook)]:
            del hooks[key]
            module._forward_pre_hooks_with_kwargs.pop(key, None)
            module._forward_hooks_with_kwargs.pop(key, None)


def has_hooks(module: nn.Module) -> bool:
    forward = len(module._forward_pre_hooks) + len(module._forward_hooks)
    return forward + len(module._backward_pre_hooks) + len(module._backward_hooks) > 0


def is_plain(module: nn.Module, kind: type[nn.Module]) -> bool:
    """Whether calling `module` would run `kind.forward` and nothing else, so that a kernel may do its work."""
    hooks = len(module._forward_pre_hooks) + len(module._forward_hooks)  # as `has_hooks`, without the call
    hooks += len(module._backward_pre_hooks) + len(module._backward_hooks)
    return hooks == 0 and type(module).forward is kind.forward and "forward" not in module.__dict__


def has_global_hooks() -> bool:
    return bool(nn.modules.module._global_forward_pre_hooks or nn.modules.module._global_forward_hooks)


def attributes(module: nn.Module, kind: type[nn.Module], *names: str) -> list[Any]:
    """`getattr` for each name. `Module.__getattr__` is as slow as a launch, and a plain `kind` can do without it."""
    found = []
    for name in names:
        if type(module) is not kind or name in module.__dict__:
            found.append(getattr(module, name))
        elif name in module._parameters:
            found.append(module._parameters[name])
        elif name in module._buffers:
            found.append(module._buffers[name])
        else:
            found.append(module._modules[name] if name in module._modules else getattr(module, name))
    return found


def gradient_hooks(tensor: Tensor) -> Iterable[Callable[..., Any]]:
    return (tensor._backward_hooks or {}).values()


def running_node() -> Any:
    """The node of the graph whose hook or backward is running."""
    return torch._C._current_autograd_node()


def accumulated_leaf(node: Any) -> Tensor | None:
    """The tensor to whose `.grad` this node adds, if it is such a node."""
    return getattr(node, "variable", None)


def norm_of_each(tensors: list[Tensor], dtype: torch.dtype) -> list[Tensor]:
    """In one launch. `torch.nn.utils.get_total_norm` would round each to its tensor's dtype."""
    return list(torch._foreach_norm(tensors, 2, dtype=dtype))


def scale_each(tensors: list[Tensor], factor: Tensor) -> None:
    torch._foreach_mul_(tensors, factor)


def is_view(tensor: Tensor) -> bool:
    return tensor._base is not None


def untracked_view(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    """A view that autograd takes for a tensor of its own."""
    return torch.ops.aten._unsafe_view.default(tensor, shape)


def assert_async(holds: Tensor, problem: str) -> None:
    torch._assert_async(holds, problem)


def keep_in_graphs(op: Any) -> None:
    """Stop compilers from dropping an op whose result nobody reads."""
    torch.fx.node.has_side_effect(op)


def mark_static_address(tensor: Tensor) -> None:
    torch._dynamo.mark_static_address(tensor)


@constant_when_compiling  # so that it runs while Dynamo traces, and only then
def let_module_values_vary() -> None:
    """Take parameters' sizes and modules' ints as inputs, until `restore_dynamo_settings` or the end of the trace."""
    from torch._dynamo import config
    from torch._dynamo.symbolic_convert import tls

    if (tracer := getattr(tls, "current_tx", None)) is not None:
        tls.engram_settings = settings = contextlib.ExitStack()
        # An error or a graph break ends the trace without running the traced code's `finally`.
        tracer.output.add_cleanup_hook(settings.close)
        varying = config.patch(
            force_parameter_static_shapes=False,
            force_nn_module_property_static_shapes=False,
            allow_unspec_int_on_nn_module=True,
        )
        settings.enter_context(varying)


@constant_when_compiling
def restore_dynamo_settings() -> None:
    from torch._dynamo.symbolic_convert import tls

    if (settings := getattr(tls, "engram_settings", None)) is not None:
        settings.close()


def ignore_in_ddp(model: nn.Module, names: list[str]) -> None:
    """Add to the parameters and buffers that DDP leaves alone."""
    names = sorted({*getattr(model, "_ddp_params_and_buffers_to_ignore", ()), *names})
    nn.parallel.DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, names)


def communication_hook_name(ddp: Any) -> str | None:
    return ddp._get_ddp_logging_data().get("comm_hook")


def divides_by_active_ranks(ddp: Any) -> bool:
    """Whether it is inside `join(divide_by_initial_world_size=False)`, or has been."""
    return ddp._join_config.enable and not getattr(ddp, "_divide_by_initial_world_size", True)


def tensors_in(output: Any) -> Iterable[Tensor]:
    """Those that DDP itself finds in a model's output."""
    return nn.parallel.distributed._find_tensors(output)


def process_group_named(name: Any) -> "torch.distributed.ProcessGroup":
    return torch.distributed.distributed_c10d._resolve_process_group(name)


def ignore_in_fsdp(module: nn.Module) -> None:
    """FSDP2 passes by a module that is marked as another of PyTorch's wrappers'."""
    from torch.distributed._composable.contract import REGISTRY_KEY, RegistryItem

    vars(module).setdefault(REGISTRY_KEY, {})["replicate"] = RegistryItem()


def fsdp_modules() -> list[nn.Module]:
    from torch.distributed._composable_state import _module_state_mapping

    return [module for module in _module_state_mapping if hasattr(module, "_get_fsdp_state")]


def fsdp_reductions(module: Any) -> list[tuple[int, float]]:
    """For each group of its own weights, the number of ranks whose gradients are summed, and the sum's divisor."""
    state = module._get_fsdp_state()
    groups = (
        state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else filter(None, [state._fsdp_param_group])
    )
    return [(ranks := group.mesh_info.mesh.size(), group.gradient_divide_factor or ranks) for group in groups]
