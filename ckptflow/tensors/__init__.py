"""Tensors as recipes over byte ranges, and streaming them."""
