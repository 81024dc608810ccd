"""The gate as functions: `engram_gate`, and its four explicit steps."""

from engram.functional.gate import engram_gate, engram_gate_bwd, engram_gate_fwd
from engram.functional.weights import engram_fused_weight, engram_grad_w_reduce

__all__ = ["engram_fused_weight", "engram_gate", "engram_gate_bwd", "engram_gate_fwd", "engram_grad_w_reduce"]
