"""Shell completion of commands, keys and presets. In ~/.bashrc:

  eval "$(ckptflow complete)"

In zsh, run `autoload -U bashcompinit && bashcompinit` before it.
"""

import os
import sys
from contextlib import suppress
from itertools import pairwise
from pathlib import Path

from flows.__main__ import COMMANDS

_SET_UP = "complete -o default -o nospace -C 'ckptflow complete' ckptflow"
_BOOLEAN = ("dry_run", "history", "overwrite", "dequantize", "stream", "checklist")


def _candidates(before: list[str], word: str) -> list[str]:
    """Return the possible completions of ``word``, given the words ``before`` it.

    A completion that ends the argument ends in a space. With none, the shell completes a file's
    name.
    """
    if len(before) < 2:
        return [f"{name} " for name in COMMANDS]
    if word.startswith("-"):
        return ["--help ", "--json ", "--quiet ", "--config-dir "]
    from ckptflow.base.errors import CkptflowError
    from ckptflow.output.settings import CHOICES, LEVELS, SHORT_DTYPES
    from ckptflow.plugin_loader import load_plugins
    from flows.cli import config

    with suppress(CkptflowError):  # the command itself reports a broken plugin
        load_plugins()  # not those of --config-dir: a key press must not run a folder's code
    key, has_value, _ = word.partition("=")
    if not has_value:
        command = before[1]
        takes_keys = command in ("convert", "sample", "batch", "schedule") or len(before) > 2
        keys = config.all_keys()
        if command in ("batch", "schedule"):
            keys.append("batch")
        return [f"{each}=" for each in keys] if takes_keys else []
    config_dirs = [path for flag, path in pairwise(before) if flag in ("-cd", "--config-dir")]
    folders = [
        Path(each).expanduser() for each in (*config_dirs, os.environ.get(config.FOLDER)) if each
    ]
    values = [
        name for folder in (config.BUILT_IN, *folders) for name in config.choices(key, folder)
    ]
    values += LEVELS if key == "verify" else CHOICES.get(key.removeprefix("target."), ())
    values += SHORT_DTYPES if key == "target.dtype" else ()
    values += ("true", "false") if key.endswith(_BOOLEAN) else ()
    return [f"{key}={value} " for value in values]


def main() -> None:
    """Print the completions when bash calls this, and otherwise the line that sets them up."""
    if "COMP_LINE" not in os.environ:
        print(__doc__ if len(sys.argv) > 1 else _SET_UP)
        return
    line = os.environ["COMP_LINE"][: int(os.environ.get("COMP_POINT", sys.maxsize))]
    *before, word = line.split(" ")
    # bash completes only what follows an equals sign, and passes that as its second argument.
    prefix_length = len(word) - len(sys.argv[2].lstrip("=")) if len(sys.argv) > 2 else 0
    for candidate in _candidates(list(filter(None, before)), word):
        if candidate.startswith(word) and candidate.isprintable():
            print(candidate[prefix_length:])


if __name__ == "__main__":
    main()
