"""Text from a user or a file, made safe to show and to paste."""

import os
import re
import shlex

from ckptflow.base.errors import BULLET

_SECRETS = ("HF_TOKEN", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")
# A token of the Hub's, unless it is a folder's name; and the credentials in a URL.
_CREDENTIALS = re.compile(r"(?<![\w/])hf_[A-Za-z]{34}(?![\w/])|(?<=://)[^/\s:@]+:[^/\s@]+(?=@)")


def printable(text: str) -> str:
    """One line, with no control characters and no credentials."""
    shown = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
    for name in _SECRETS:
        if len(secret := os.environ.get(name, "")) >= 8:
            shown = shown.replace(secret, "***")
    return _CREDENTIALS.sub("***", shown)


def printable_message(text: str) -> str:
    """The same, but a list stays one."""
    return BULLET.join(map(printable, text.split(BULLET)))


def shell_word(text: str) -> str:
    """For bash and zsh. ``printable`` leaves it as it is."""
    if text.isprintable():
        return shlex.quote(text)
    escaped = (
        c if c.isprintable() and c not in "'\\" else "".join(f"\\x{b:02x}" for b in os.fsencode(c))
        for c in text
    )
    return f"$'{''.join(escaped)}'"
