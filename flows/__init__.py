"""The commands. Each is ``python -m flows.NAME``, or ``ckptflow NAME`` once installed."""

import os

# Prefect and the Hub client read these as they are imported.
os.environ.setdefault("DO_NOT_TRACK", "1")
os.environ.setdefault("PREFECT_SERVER_ANALYTICS_ENABLED", "false")
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
