"""The commands. Each is ``python -m flows.NAME``, or ``ckptflow NAME`` once installed."""

import gc
import os
import signal
import sys
from pathlib import Path

# Prefect and the Hub client read these as they are imported.
os.environ.setdefault("DO_NOT_TRACK", "1")
os.environ.setdefault("PREFECT_SERVER_ANALYTICS_ENABLED", "false")
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")

_IS_A_COMMAND = sys.argv[:1] == ["-m"] or Path(*sys.argv[:1]).name == "ckptflow"
if _IS_A_COMMAND:
    # Imports and plans make millions of objects that stay. Python would scan them again and again.
    gc.set_threshold(50_000)

# While a command is still being imported, Ctrl-C should end it without a traceback.
if _IS_A_COMMAND and signal.getsignal(signal.SIGINT) is signal.default_int_handler:
    signal.signal(signal.SIGINT, signal.SIG_DFL)
