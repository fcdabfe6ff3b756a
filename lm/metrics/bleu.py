"""BLEU and chrF as sacreBLEU gives them, and the paired bootstrap on them."""

import dataclasses
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from lm.errors import require_choice
from lm.metrics.scores import PerExample

# sacreBLEU's others need a dictionary or a download.
BLEU_TOKENIZERS = ("auto", "13a", "intl", "zh", "char", "none")

_CHINESE = "\u3400-\u9fff\uf900-\ufaff\U00020000-\U0003ffff"
# Thai, Lao, Tibetan, Burmese, Khmer, kana and Korean: it takes a dictionary to find their words.
_UNCUT = "\u0e00-\u109f\u1100-\u11ff\u1780-\u17ff\u3040-\u30ff\uac00-\ud7af\uff66-\uff9f"


@dataclasses.dataclass(frozen=True)
class TranslationScores:
    """From 0 to 100. Two figures can be compared only if their signatures are equal."""

    bleu: float
    chrf: float
    bleu_signature: str
    chrf_signature: str
    length_ratio: float  # Words written for each word of the references.


def score_translations(
    hypotheses: Sequence[str], references: Sequence[str], tokenizer: str = "auto"
) -> TranslationScores:
    """Cased figures for a whole corpus of detokenised text, with one reference for each."""
    import sacrebleu

    bleu, chrf = _bleu(tokenizer, references), sacrebleu.CHRF()
    words, characters = (m.corpus_score(hypotheses, [references]) for m in (bleu, chrf))
    signatures = str(bleu.get_signature()), str(chrf.get_signature())
    return TranslationScores(words.score, characters.score, *signatures, words.ratio)


def bleu_per_sentence(
    hypotheses: Sequence[str], references: Sequence[str], tokenizer: str = "auto", digest: str = ""
) -> PerExample:
    """The counts from which BLEU follows, for a bootstrap over sentences (Koehn, 2004)."""
    bleu = _bleu(tokenizer, references)

    def counts(hypothesis: str, reference: str) -> list[int]:
        score = bleu.corpus_score([hypothesis], [[reference]])
        return [*score.counts, *score.totals, score.sys_len, score.ref_len]

    def of_sums(sums: np.ndarray) -> np.ndarray:
        scores = (
            bleu.compute_bleu(s[:4], s[4:8], *s[8:], bleu.smooth_method) for s in sums.tolist()
        )
        return np.array([score.score for score in scores])

    values = np.array(list(map(counts, hypotheses, references)))
    return PerExample(values, of_sums, digest, "sentences", resamples=2000, grouped=False)


def chrf_per_sentence(
    hypotheses: Sequence[str], references: Sequence[str], digest: str = ""
) -> PerExample:
    """As `bleu_per_sentence`. These are the methods that sacreBLEU's own bootstrap calls."""
    import sacrebleu

    chrf = sacrebleu.CHRF()

    def of_sums(sums: np.ndarray) -> np.ndarray:
        return np.array([chrf._compute_score_from_stats(s).score for s in sums.tolist()])

    values = np.array(chrf._extract_corpus_statistics(hypotheses, [references]))
    return PerExample(values, of_sums, digest, "sentences", resamples=2000, grouped=False)


def choose_tokenizer(references: Sequence[str]) -> str:
    """By their script: `zh` for Chinese, `char` for Japanese, Korean or Thai, or else `13a`."""
    text = "\n".join(references)
    units = f"[{_CHINESE}]", f"[{_UNCUT}]", f"[^\\W\\d{_CHINESE}{_UNCUT}]+"
    chinese, uncut, words = (len(re.findall(unit, text)) for unit in units)
    if chinese + uncut <= words:
        return "13a"
    return "zh" if chinese > 9 * uncut else "char"  # Japanese has Chinese characters too.


def _bleu(tokenizer: str, references: Sequence[str]) -> Any:
    import sacrebleu

    require_choice("BLEU tokenizer", tokenizer, BLEU_TOKENIZERS)
    return sacrebleu.BLEU(
        tokenize=choose_tokenizer(references) if tokenizer == "auto" else tokenizer
    )
