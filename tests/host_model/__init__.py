"""Runs the generated CUDA and AscendC source on the host, checking each access. This folder holds what both share."""
