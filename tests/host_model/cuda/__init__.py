"""Runs the generated CUDA source on the host. `docs/cuda.md` says what this checks, and what it can't."""

from tests.host_model.cuda.backend import ModelBackend, make_backend

__all__ = ["ModelBackend", "make_backend"]
