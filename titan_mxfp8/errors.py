"""Errors that are the user's to mend."""

import difflib
from collections.abc import Iterable


class UsageError(ValueError):
    """Bad input. The message names the cause and the fix, so commands print no traceback."""


def suggest(given: str, choices: Iterable[str]) -> str:
    """The sentence that follows "unknown name"."""
    folded = {choice.lower(): choice for choice in sorted(choices)}
    if closest := difflib.get_close_matches(given.lower(), folded, n=1, cutoff=0.8):
        return f'Did you mean "{folded[closest[0]]}"?'
    return f"Use one of: {', '.join(folded.values())}."
