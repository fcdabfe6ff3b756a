"""ROUGE (Lin, 2004) as `rouge-score` gives it, and for the scripts that it drops too."""

import functools
import re
import types
import unicodedata
from collections.abc import Sequence

from lm.errors import require, require_choice
from lm.metrics.scores import Averages

ROUGES = ("rouge1", "rouge2", "rougeL")
# `rouge-score` keeps only ASCII's letters and digits. It can stem those, as most papers do.
ROUGE_TOKENIZERS = ("auto", "ascii", "stemmed", "unicode")

# Thai, Lao, Burmese, Khmer, kana and Chinese have no spaces, so each character is a word.
_UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff"
_UNSPACED += "\u3400-\u9fff\uf900-\ufaff\U00020000-\U0003ffff"
_FOREIGN_SHARE = 0.05  # English has fewer words with other letters. French and German have more.


def score_summaries(
    summaries: Sequence[str], references: Sequence[str], tokenizer: str = "auto"
) -> Averages:
    """The means of the F-measures, from 0 to 1, with one reference for each summary."""
    from rouge_score.rouge_scorer import RougeScorer  # It imports nltk, which is slow.

    require(len(summaries) == len(references) > 0, "Give one reference for each summary.")
    tokenizer = choose_rouge_tokenizer(references, tokenizer)
    own = types.SimpleNamespace(tokenize=unicode_words) if tokenizer == "unicode" else None
    scorer = RougeScorer(ROUGES, use_stemmer=tokenizer == "stemmed", tokenizer=own)
    found = list(map(scorer.score, references, summaries))
    return Averages(**{name: [each[name].fmeasure for each in found] for name in ROUGES})


def choose_rouge_tokenizer(references: Sequence[str], tokenizer: str = "auto") -> str:
    """`auto` is `ascii`, unless that would break many of the words, or most of one reference's."""
    require_choice("ROUGE tokenizer", tokenizer, ROUGE_TOKENIZERS)
    if tokenizer != "auto":
        return tokenizer
    broken = [[not word.isascii() for word in unicode_words(text)] for text in references]
    many = sum(map(sum, broken)) > _FOREIGN_SHARE * sum(map(len, broken))
    return "unicode" if many or any(2 * sum(own) > len(own) for own in broken) else "ascii"


def unicode_words(text: str) -> list[str]:
    """In lower case, without punctuation. For ASCII they are those of `rouge-score`."""
    return _word().findall(unicodedata.normalize("NFKC", text).casefold())


@functools.cache
def _word() -> re.Pattern[str]:
    # `\w` lacks the combining marks, which are the vowels of Hindi and Thai.
    marks = "".join(c for c in map(chr, range(0x300, 0x2000)) if unicodedata.category(c)[0] == "M")
    return re.compile(f"(?=\\w)[{_UNSPACED}][{marks}]*|(?:[^\\W_{_UNSPACED}][{marks}]*)+")
