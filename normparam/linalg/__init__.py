"""Tensors in, tensors out: nothing here knows of a module."""
