"""Runs Python in a new process, for what happens at import, on a cold cache or between ranks."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent


def start(*arguments, cwd=ROOT, **environment):
    """An environment variable that is `None` is removed."""
    merged = {name: str(value) for name, value in (os.environ | environment).items() if value is not None}
    command = [sys.executable, *map(str, arguments)]
    return subprocess.Popen(command, cwd=cwd, env=merged, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)


def finish(process, status=0):
    try:
        output, _ = process.communicate(timeout=600)
    finally:
        process.kill()
    assert process.returncode == status, output
    return output


def run(*arguments, status=0, **options):
    return finish(start(*arguments, **options), status)
