"""The n-gram hash and the table lookup in one launch."""

from engram.kernels.declaration import CpuProgram, CudaProgram, Declaration
from engram.kernels.lookup import blocks, reference, samples
from engram.kernels.lookup.arithmetic import check_hash_arithmetic
from engram.kernels.lookup.contract import DecodeSpec, LookupSpec

KERNELS = (
    Declaration(
        "lookup",
        LookupSpec,
        reference.lookup_kernel,
        samples.lookup,
        lambda sizes: [LookupSpec(), *LookupSpec.quantized(sizes.kv_dtype)],
        {
            "cpu": CpuProgram("lookup.cpu:lookup"),
            "cuda": CudaProgram("lookup.cuda:lookup", blocks.lookup_blocks, lambda spec: blocks.LANES),
        },
        check_hash_arithmetic,
    ),
    Declaration(
        "decode_rows",
        DecodeSpec,
        reference.decode_kernel,
        samples.decode,
        lambda sizes: DecodeSpec.quantized(sizes.kv_dtype),
        {
            "cpu": CpuProgram("lookup.cpu:decode"),
            "cuda": CudaProgram("lookup.cuda:decode", blocks.decode_blocks, lambda spec: blocks.LANES),
        },
    ),
)
