"""Whether a model's memory learns, and what it adds."""

from engram.inspection.report import LayerReport, MemoryReport
from engram.inspection.watching import inspect_memory

__all__ = ["LayerReport", "MemoryReport", "inspect_memory"]
