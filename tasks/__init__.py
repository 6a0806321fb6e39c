"""The engine's steps as Prefect tasks, the runner that starts them, and their artifacts."""
