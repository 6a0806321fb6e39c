"""Summaries and pictures of a conversion's results."""
