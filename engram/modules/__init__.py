"""Layers: parameters, buffers and `state_dict`."""
