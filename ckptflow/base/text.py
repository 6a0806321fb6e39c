"""Text from a user or a file, made safe to show and to paste."""

import os
import re
import shlex

from ckptflow.base.errors import BULLET

_SECRET_VARIABLES = ("HF_TOKEN", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")
# Matches a Hugging Face token (unless it is a folder's name), or the user and password in a URL.
_CREDENTIALS = re.compile(r"(?<![\w/])hf_[A-Za-z]{34}(?![\w/])|(?<=://)[^/\s:@]+:[^/\s@]+(?=@)")


def printable(text: str) -> str:
    """Return the text as one line, with control characters escaped and credentials masked."""
    # ascii() gives the escape sequence, between quotes that the slice removes.
    shown = "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
    for name in _SECRET_VARIABLES:
        secret = os.environ.get(name, "")
        if len(secret) >= 8:  # a shorter value could match ordinary text
            shown = shown.replace(secret, "***")
    return _CREDENTIALS.sub("***", shown)


def printable_message(text: str) -> str:
    """Apply ``printable`` to an error message, but keep the line breaks of its bulleted list."""
    return BULLET.join(map(printable, text.split(BULLET)))


def shell_word(text: str) -> str:
    """Quote the text as one word for bash and zsh, in a form that ``printable`` does not change."""
    if text.isprintable():
        return shlex.quote(text)
    escaped = ""
    for character in text:
        if character.isprintable() and character not in "'\\":
            escaped += character
        else:
            escaped += "".join(f"\\x{byte:02x}" for byte in os.fsencode(character))
    return f"$'{escaped}'"
