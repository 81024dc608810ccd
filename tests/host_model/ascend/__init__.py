"""Runs the generated AscendC on the host. `docs/ascend.md` says what this checks, and what it can't."""

from tests.host_model.ascend.backend import ModelBackend, make_backend

__all__ = ["ModelBackend", "make_backend"]
