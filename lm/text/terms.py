"""Cuts raw text into words, in any script."""

import functools
import re
import unicodedata

# Kana and Chinese characters. They have no spaces between words, so each stands alone.
_UNSPACED = "\u3040-\u30ff\u3400-\u9fff\uf900-\ufaff\U00020000-\U0003ffff"


def split_terms(text: str) -> list[str]:
    """Words in lower case. Each mark of punctuation, emoji or Chinese character is one too."""
    folded = unicodedata.normalize("NFKC", text).lower().replace("\u2019", "'")
    return [folded] if folded.isascii() and folded.isalnum() else _word().findall(folded)


@functools.cache
def _word() -> re.Pattern[str]:
    # `\w` lacks the combining marks, which are the vowels of Hindi and Thai.
    marks = "".join(c for c in map(chr, range(0x300, 0x2000)) if unicodedata.category(c)[0] == "M")
    letters = f"(?:[^\\W{_UNSPACED}]|[{marks}])+"
    return re.compile(f"{letters}(?:'{letters})?|\\S")
