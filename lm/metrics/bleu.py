"""BLEU and chrF as sacreBLEU gives them, and the paired bootstrap on BLEU."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from lm.errors import require_choice
from lm.metrics.intervals import bootstrap_draws

# sacreBLEU's others need a dictionary or a download.
BLEU_TOKENIZERS = ("13a", "intl", "zh", "char", "none")


@dataclasses.dataclass(frozen=True)
class TranslationScores:
    """From 0 to 100. Two figures can be compared only if their signatures are equal."""

    bleu: float
    chrf: float
    bleu_signature: str
    chrf_signature: str
    length_ratio: float  # Words written for each word of the references.


def score_translations(
    hypotheses: Sequence[str], references: Sequence[str], tokenizer: str = "13a"
) -> TranslationScores:
    """Cased figures for a whole corpus of detokenised text, with one reference for each."""
    import sacrebleu

    bleu, chrf = _bleu(tokenizer), sacrebleu.CHRF()
    words, characters = (m.corpus_score(hypotheses, [references]) for m in (bleu, chrf))
    signatures = str(bleu.get_signature()), str(chrf.get_signature())
    return TranslationScores(words.score, characters.score, *signatures, words.ratio)


def resample_bleu(
    systems: Sequence[Sequence[str]],
    references: Sequence[str],
    tokenizer: str = "13a",
    resamples: int = 2000,
    seed: int = 0,
) -> np.ndarray:
    """`[M, R]`: each system's BLEU on sentences drawn with replacement (Koehn, 2004).

    All systems get the same draws, so the difference of two rows is a paired one.
    """
    bleu, draws = _bleu(tokenizer), bootstrap_draws(len(references), resamples, seed)

    def counts(hypothesis: str, reference: str) -> list[int]:
        score = bleu.corpus_score([hypothesis], [[reference]])
        return [*score.counts, *score.totals, score.sys_len, score.ref_len]

    def of_sums(sums: list[int]) -> float:
        return float(bleu.compute_bleu(sums[:4], sums[4:8], *sums[8:], bleu.smooth_method).score)

    tables = (np.array(list(map(counts, system, references))) for system in systems)
    return np.array([list(map(of_sums, (draws @ table).tolist())) for table in tables])


def _bleu(tokenizer: str) -> Any:
    import sacrebleu

    require_choice("BLEU tokenizer", tokenizer, BLEU_TOKENIZERS)
    return sacrebleu.BLEU(tokenize=tokenizer)
