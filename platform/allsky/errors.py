"""The error for a user's mistake, and help with wording it."""

from collections.abc import Iterable
from difflib import get_close_matches


class UserError(Exception):
    """A mistake that the user can mend. The message names the cause and the way out."""


def listing(names: Iterable[object], most: int = 8) -> str:
    """Join names with commas, cutting a long list short."""
    words = [str(name) for name in names]
    rest = f" and {len(words) - most} more" if len(words) > most else ""
    return ", ".join(words[:most]) + rest


def unknown(kind: str, name: str, known: Iterable[str]) -> UserError:
    """The error for a name that is not among `known`, with the nearest one that is."""
    known = list(known)
    nearest = get_close_matches(name.lower(), known, n=1)
    if nearest:
        return UserError(f"Unknown {kind} '{name}'. Did you mean '{nearest[0]}'?")
    return UserError(f"Unknown {kind} '{name}'. Known: {listing(known, most=16) or 'none yet'}.")
