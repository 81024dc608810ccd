"""The commands of `engram`."""
