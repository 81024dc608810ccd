"""TileLang programs, and the code that builds, caches and launches them."""
