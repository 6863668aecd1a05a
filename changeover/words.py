"""Numbers and lists as they read in a sentence."""

from collections.abc import Iterable


def count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def span(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.1f}".removesuffix(".0") + " s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"


def some(items: Iterable[str], most: int = 3) -> str:
    """The first few items, so that a message stays short however many there are."""
    listed = list(items)
    rest = f"; and {len(listed) - most} more" if len(listed) > most else ""
    return "; ".join(listed[:most]) + rest


def percent(share: float) -> str:
    return f"{share * 100:g}%"
