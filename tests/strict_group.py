"""Makes gloo refuse what NCCL refuses. It sits in the dispatcher, so it also sees the calls of DDP's C++."""

import functools
import os
import runpy
import sys

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_leaves

_COLLECTIVES = """
    allreduce_ allreduce_coalesced_ broadcast_ allgather_ _allgather_base_ allgather_into_tensor_coalesced_
    reduce_scatter_ _reduce_scatter_base_ reduce_scatter_tensor_coalesced_ alltoall_ alltoall_base_ reduce_ gather_
    scatter_ send recv_
"""
_BITWISE = [int(each) for each in (dist.ReduceOp.BAND, dist.ReduceOp.BOR, dist.ReduceOp.BXOR)]
_BELOW = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)


def _checked(op, keys, *arguments):
    for each in tree_leaves(arguments):
        if isinstance(each, torch.Tensor):
            if each.is_sparse:
                raise RuntimeError(f"NCCL does not support {op} with sparse tensors")
            if not each.is_contiguous() or each.dtype is torch.int16:
                raise RuntimeError(f"NCCL does not support {op} with {each.dtype} and strides {each.stride()}")
        elif isinstance(each, torch.ScriptObject) and each._type().name() == "ReduceOp" and each.op() in _BITWISE:
            raise RuntimeError("NCCL does not support bitwise reductions")
    return op.redispatch(keys & _BELOW, *arguments)


@functools.cache
def refuse_what_nccl_refuses():
    """For the rest of this process."""
    library = torch.library.Library("c10d", "IMPL")
    for name in _COLLECTIVES.split():
        check = functools.partial(_checked, getattr(torch.ops.c10d, name).default)
        library.impl(name, check, "BackendSelect", with_keyset=True)
    return library


if __name__ == "__main__":  # runs a script
    refuse_what_nccl_refuses()
    del sys.argv[0]
    sys.path[0] = os.path.dirname(sys.argv[0])
    runpy.run_path(sys.argv[0], run_name="__main__")
