"""Hydra, arguments and the terminal. Nothing here imports Prefect."""
