"""Names as a file system that ignores case compares them."""

import unicodedata


def folded(name: str) -> str:
    """One spelling for all that a file system may take for the same name."""
    if name.isascii():
        return name.lower()
    # `lower` picks one of two sigmas by the letters around it, so a part of a name could fold unlike the whole.
    lower = name.lower().replace("\N{GREEK SMALL LETTER FINAL SIGMA}", "\N{GREEK SMALL LETTER SIGMA}")
    return unicodedata.normalize("NFC", lower)
