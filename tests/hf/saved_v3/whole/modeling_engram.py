"""This model has an Engram memory. The package engram-gate loads it."""

try:
    from engram.hf.auto import *  # noqa: F403
except ImportError as error:
    raise ImportError(
        "This model needs engram-gate 0.3 or later. That is not on PyPI, where `engram` is another project. "
        "In a clone of engram-gate's repository, run: pip install '.[hf]'"
    ) from error
