"""From a config's `data.mix` to its corpora and their tokens."""

import dataclasses
import hashlib
import itertools
from collections.abc import Sequence

from lm.data.corpus import Joined
from lm.data.mix import Mix
from lm.errors import require
from lm.problem.corpora import Corpora, Tokens, fit_to, open_sources, tokenize
from lm.problem.protocol import Setup
from lm.text import Tokenizer
from lm.text.fit import SAMPLE_BYTES, SAMPLE_BYTES_PER_PIECE


@dataclasses.dataclass(frozen=True)
class Mixed(Corpora):
    """`train` and `valid` join those of the `sources`."""

    mix: Mix
    sources: Sequence[Corpora]

    @property
    def digests(self) -> dict[str, str]:
        """The validation data does not depend on the weights, so a sweep can vary them."""
        each = [source.digests for source in self.sources]
        shares = [(start, [str(w / sum(ws)) for w in ws]) for start, ws in self.mix.phases]
        parts = {
            "train": [[digests["train"] for digests in each], shares],
            "valid": sorted({digests["valid"] for digests in each}),
        }
        return {name: hashlib.sha256(repr(x).encode()).hexdigest() for name, x in parts.items()}


def read(setup: Setup) -> Mixed:
    require(
        setup.is_neural, "Only a network trains on data.mix. Count each source, and use lm mix."
    )
    setup.refuse("A mixture", "data.buckets")
    mix = Mix.parse(setup.data.mix, setup.data.weights)
    sources = open_sources(setup, mix.sources)
    valid = sources[0].valid if setup.data.valid else Joined([each.valid for each in sources])
    train = Joined([each.train for each in sources])
    return Mixed(train, valid, mix, sources, settings=sources[0].settings)


def tokenize_sources(setup: Setup, mixed: Mixed, tokenizer: Tokenizer | None) -> list[Tokens]:
    """A new tokenizer ignores the weights, so that one set of tokens serves all mixtures."""
    tokenizer = tokenizer or _fit(setup, mixed)
    return [tokenize(setup, source, tokenizer) for source in mixed.sources]


def _fit(setup: Setup, mixed: Mixed) -> Tokenizer:
    """Subwords come from a like amount of each source, so that a small one is spelt well too."""
    corpora = [source.train for source in mixed.sources]
    sizes = [corpus.summary.bytes for corpus in corpora]
    enough = max(min(sizes), SAMPLE_BYTES, SAMPLE_BYTES_PER_PIECE * setup.tokenizer.vocab_size)
    is_sampled = setup.tokenizer.kind in ("bpe", "unigram")
    strides = [max(size // enough, 1) if is_sampled else 1 for size in sizes]
    texts = (
        chunk.text
        for corpus, stride in zip(corpora, strides, strict=True)
        for chunk in itertools.islice(corpus.chunks(), 0, None, stride)
    )
    return fit_to(setup, texts, sum(size // n for size, n in zip(sizes, strides, strict=True)))
