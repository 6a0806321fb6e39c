"""Reads tokenizers, and chooses the files that are copied with the weights."""
