"""Names, sizes and counts as people read them."""

from __future__ import annotations


def printable(text: str) -> str:
    """Spell out control characters, so that a name cannot move the cursor or fake a line."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def human_size(count: float) -> str:
    """Return a byte count as ``812 B`` or ``474.7 MiB``."""
    for unit in ("B", "KiB", "MiB", "GiB", "TiB", "PiB"):
        if count < 1024 or unit == "PiB":
            break
        count /= 1024
    return f"{count:.0f} B" if unit == "B" else f"{count:.1f} {unit}"


def counted(count: int, noun: str) -> str:
    """Return ``1 file`` or ``2,000 files``."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
