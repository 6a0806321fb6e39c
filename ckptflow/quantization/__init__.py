"""Reads quantised weights, and decodes them to floats."""
