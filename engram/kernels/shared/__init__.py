"""The parts that several ops' programs and references have in common."""
