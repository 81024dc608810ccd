"""Tables that don't fit beside the model: in host memory, or memory-mapped from a file."""

from engram.offload.host import to_host
from engram.offload.mapped import map_table

__all__ = ["map_table", "to_host"]
