"""Megatron-Core checkpoints: a file for each rank, torch_dist, and the loose CLIP files."""
