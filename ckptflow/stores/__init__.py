"""Stores know how a trainer's files make whole tensors, and nothing of what those tensors mean."""
