"""Prefect's servers, flows and runs."""
