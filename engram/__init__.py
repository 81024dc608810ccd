"""Engram's n-gram memory and its gate, on fused TileLang kernels."""

__version__ = "0.1.0"
