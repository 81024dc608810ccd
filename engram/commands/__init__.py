"""The commands of `python -m engram`."""
