"""A translator that writes summaries: it is ranked by ROUGE, and has a search of its own."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Self

import numpy as np

from lm.data.formats.files import Source
from lm.data.parallel import Pairs
from lm.kinds.translator.model import Translation, Translator, TranslatorEvaluation
from lm.metrics.rouge import ROUGES, choose_rouge_tokenizer, score_summaries

_REPEATING_SHARE = 0.02  # Of the references, the most that a ban on repeats may rule out.


@dataclasses.dataclass(frozen=True)
class SummaryEvaluation(TranslatorEvaluation):
    rouge1: float
    rouge2: float
    rougeL: float
    rouge_tokenizer: str


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Summarizer(Translator):
    metrics: ClassVar = dict.fromkeys(ROUGES, "higher")
    headline: ClassVar = (*ROUGES, "rouge_tokenizer")

    rouge_tokenizer: str = "auto"

    @classmethod
    def of(cls, model: Translator, search: Mapping[str, Any]) -> Self:
        if isinstance(model, cls):
            return model
        own = {field.name: getattr(model, field.name) for field in dataclasses.fields(model)}
        return dataclasses.replace(cls(**own), search=search)

    def evaluate(
        self, data: Pairs | Source, *arguments: Any, rouge_tokenizer: str = "", **settings: Any
    ) -> Any:
        """As a translator's, with ROUGE too."""
        model = dataclasses.replace(self, rouge_tokenizer=rouge_tokenizer or self.rouge_tokenizer)
        return Translator.evaluate(model, data, *arguments, **settings)

    def scores(
        self, pairs: Pairs, found: Sequence[Translation], bleu_tokenizer: str = "auto"
    ) -> SummaryEvaluation:
        usual = super().scores(pairs, found, bleu_tokenizer)
        tokenizer = choose_rouge_tokenizer(pairs.targets, self.rouge_tokenizer)
        rouge = score_summaries([each.text for each in found], pairs.targets, tokenizer)
        each = {
            name: dataclasses.replace(values, digest=pairs.digest, unit="summaries")
            for name, values in rouge.per_example.items()
        }
        figures = {name: getattr(rouge, name) for name in ROUGES}
        scores = SummaryEvaluation(**vars(usual), **figures, rouge_tokenizer=tokenizer)
        return scores.with_examples(**usual.per_example, **each)


def search_for(targets: Sequence[np.ndarray]) -> dict[str, int]:
    """Rules out what the references seldom do: repeating an n-gram, or being twice as long."""

    def repeats(ids: list[int], n: int) -> bool:
        return len({tuple(ids[i : i + n]) for i in range(len(ids) - n + 1)}) <= len(ids) - n

    sample = [ids.tolist() for ids in targets[:: len(targets) // 1000 + 1]]
    sizes = (
        n
        for n in (3, 4, 6, 8, 16, 32)
        if np.mean([repeats(x, n) for x in sample]) <= _REPEATING_SHARE
    )
    return {"no_repeat_ngram_size": next(sizes, 0), "max_tokens": 2 * max(map(len, targets))}
