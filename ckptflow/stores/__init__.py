"""Joins a trainer's shard files into whole tensors, without knowing the model's architecture."""
