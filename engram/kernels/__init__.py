"""TileLang programs, and the code that builds, caches and launches them."""

import os

# Tells a forked child from its parent.
IMPORTING_PROCESS = os.getpid()
