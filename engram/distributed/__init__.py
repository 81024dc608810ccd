"""Spreading a layer over ranks: its table by row, and its sequences by token."""

from engram.distributed.context import context_parallel
from engram.distributed.rows import local_rows as local_rows
from engram.distributed.sharding import ignore_tables_in_ddp, ignore_tables_in_fsdp, shard_table
from engram.distributed.table import ShardedTable as ShardedTable  # pickles name it here

__all__ = ["context_parallel", "ignore_tables_in_ddp", "ignore_tables_in_fsdp", "shard_table"]
