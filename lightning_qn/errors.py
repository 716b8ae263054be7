"""Errors in what the user typed on the command line."""

from collections.abc import Iterable
from difflib import get_close_matches


class UsageError(Exception):
    """An error that its message explains completely, so that no traceback is printed."""


def describe_unknown_choice(kind: str, name: str, valid: Iterable[str]) -> str:
    """Return a message for an unknown `name`, with the closest match and all valid choices."""
    choices = sorted(valid)
    matches = get_close_matches(name.lower(), choices, n=1)
    hint = f" Did you mean {matches[0]!r}?" if matches else ""
    return f"There is no {kind} {name!r}.{hint}\nValid choices: {', '.join(choices)}"
