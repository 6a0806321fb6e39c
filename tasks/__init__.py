"""The Prefect tasks. Each adds a cache key and retries to one call into the engine."""
