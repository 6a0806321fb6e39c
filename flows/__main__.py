"""The ``ckptflow`` console script."""

import importlib
import sys

COMMANDS = {
    "convert": "convert a checkpoint to another layout",
    "inspect": "say what a checkpoint is",
    "verify": "check an output folder against its checksums and manifest",
    "diff": "say whether two checkpoints hold the same model",
    "sample": "write random weights of a model's real shapes",
    "replay": "do again the conversion that made an output",
    "clean": "list or delete unfinished work",
    "batch": "run many conversions",
    "schedule": "serve a batch on its schedule",
    "ui": "open the run history in the Prefect UI",
    "complete": "print the line that sets up shell completion",
}


def main() -> None:
    name = sys.argv[1] if len(sys.argv) > 1 else "--help"
    if name in COMMANDS:
        del sys.argv[1]
        importlib.import_module(f"flows.{name}").main()
    elif name == "--version":
        print(importlib.import_module("ckptflow").__version__)
    else:
        listing = "".join(f"\n  {command:10}{purpose}" for command, purpose in COMMANDS.items())
        usage = f"usage: ckptflow COMMAND [--help]\n{listing}"
        if name not in ("-h", "--help"):
            sys.exit(f"Error: there is no command {name!r}.\n{usage}")
        print(usage)


if __name__ == "__main__":
    main()
