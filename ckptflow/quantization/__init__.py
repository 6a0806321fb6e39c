"""Quantised weights in files: their keys and their quantization_config, in both directions."""
