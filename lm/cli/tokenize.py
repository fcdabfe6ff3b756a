"""Tokenizes a corpus into the cache, where `lm train` finds it, or shows how a text is cut up.

The tokenizer is that of --model, or else is fitted to --data just as training with --config would.
"""

from typing import Any

from absl import flags as absl_flags
from absl.flags import FlagValues

import lm
from lm.cli import config_flags
from lm.errors import UserError, require
from lm.ui import output
from lm.ui.flags import define_json, define_trust

TAKES_ARGUMENTS = True
_SHOWN_CHARACTERS = 120


def define(flags: FlagValues) -> None:
    config_flags.define_config(flags, "text")
    for name, text in {
        "data": "A file, folder or glob. Short for --config.data.train.",
        "model": "A model whose tokenizer to use.",
        "text": "A text to show in pieces. Default: the beginning of the corpus.",
    }.items():
        absl_flags.DEFINE_string(name, None, text, flag_values=flags)
    define_trust(flags)
    define_json(flags)


def run(flags: FlagValues, arguments: list[str]) -> None:
    from lm.data import Corpus, tokenize_corpus
    from lm.problem.corpora import open_corpora, tokenize
    from lm.saved.loading import is_stored, open_stored

    overrides = config_flags.overrides(flags, arguments)
    corpus = store = None
    if flags.model:
        require(not overrides, "A model's tokenizer is fixed. Leave out the --config flags.")
        require(flags.data or flags.text is not None, "Give --data to tokenize or --text to show.")
        model = lm.load(flags.model, flags.trust_code)
        tokenizer = getattr(model, "tokenizer", None)
        if not tokenizer and is_stored(flags.model):
            tokenizer = open_stored(flags.model, flags.trust_code).tokenizer
        if not tokenizer:
            raise UserError(f"{flags.model} reads words, and has no tokenizer. Give another model.")
        if flags.data:
            corpus = getattr(model, "corpus", Corpus)(flags.data)
            store = tokenize_corpus(corpus, tokenizer)
    else:
        given = {"data.train": flags.data} if flags.data else {}
        config = lm.load_config(flags.config, given | overrides)
        require(config.data.train, "Give --data to fit a tokenizer to, or --model to use its own.")
        corpora = open_corpora(config)
        corpus, (tokenizer, store, *_) = corpora.train, tokenize(config, corpora)

    figures: dict[str, Any] = {"kind": tokenizer.kind, "vocab_size": tokenizer.vocab_size}
    text = flags.text
    if corpus is not None and store is not None:
        figures |= {"corpus": str(corpus), "bytes": corpus.summary.bytes, "tokens": len(store)}
        figures |= {"documents": len(store.starts), "directory": str(store.directory)}
        text = next(corpus.chunks()).text[:_SHOWN_CHARACTERS] if text is None else text
    ids = tokenizer.encode(text).tolist()
    pieces = [tokenizer.piece(id) for id in ids]
    if flags.json:
        output.print_json(figures | {"text": text, "ids": ids, "pieces": pieces})
    else:
        output.print_table(figures.items())
        print(f"\n{output.visible(' '.join(pieces))}")
