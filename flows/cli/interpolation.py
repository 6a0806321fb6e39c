"""Resolves ``${...}`` in the paths that a user types.

The text that this brings in, such as a file's name, is not resolved again.
"""

import re
from typing import Any

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from ckptflow.base.errors import CkptflowError
from ckptflow.storage import user_place

PATHS = ("source.path", "source.base", "source.tokenizer", "output.root", "output.path")


def escaped(value: Any) -> Any:
    """Escape each ``${`` in a string or a nested dict, so that resolving gives the value back."""
    if isinstance(value, dict):
        return {key: escaped(each) for key, each in value.items()}
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value


def resolve(key: str, text: str, config: dict[str, Any]) -> str:
    """Resolve the interpolations in the value of a key.

    A source path that exists under its literal name is returned as it is.
    """
    if "${" not in text:
        return text
    exists = key in PATHS and user_place(text).is_local and user_place(text).exists()
    if exists and key.startswith("source."):
        return text
    try:
        return str(OmegaConf.create(escaped(config) | {"_typed": text})["_typed"])
    except (OmegaConfBaseException, RecursionError) as error:
        if exists:
            return text
        reason = str(error).partition("\n")[0]
        raise CkptflowError(
            f"{key}={text} cannot be resolved: {reason}. For a plain ${{, write \\${{."
        ) from None
