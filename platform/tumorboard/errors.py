"""The exception that is shown to users, and helpers that format its messages."""

import difflib
from collections.abc import Iterable, Sequence

MAX_LISTED_CHOICES = 20


class TumorboardError(Exception):
    """An error that the user can fix. The command line prints it without a traceback.

    The message names the file or setting, the cause and the way to fix it.
    """


def suggest_closest_name(name: str, valid_names: Iterable[str]) -> str:
    """Return a sentence that suggests the one of `valid_names` most similar to the mistyped `name`.

    If none is similar, the sentence lists them all. It is empty if there are none, or too many to list.
    """
    choices = sorted(valid_names)
    if matches := difflib.get_close_matches(name, choices, n=1):
        return f"Did you mean {matches[0]}?"
    return f"Choose from: {', '.join(choices)}." if 0 < len(choices) <= MAX_LISTED_CHOICES else ""


def format_list(items: Sequence[str], max_count: int = 50) -> str:
    """Format up to `max_count` of `items`, each on a new indented line, and count those that are omitted."""
    lines = list(items[:max_count])
    if len(items) > max_count:
        lines.append(f"and {len(items) - max_count} more")
    return "".join(f"\n  {line}" for line in lines)


def format_count(count: int, noun: str) -> str:
    """Format `count` with the singular or plural of `noun`: `1 image`, `2,048 images`, `3 studies`."""
    plural = f"{noun[:-1]}ies" if noun.endswith("y") else f"{noun}s"
    return f"{count:,} {noun if count == 1 else plural}"
