"""The commands that fetch and prepare data."""

from typing import Any

from absl.flags import FlagValues

import lm
from lm.data import DATA_SETS, fetch_data_set
from lm.data.download import DataSet, data_dir, is_fetched
from lm.errors import UserError, require, require_choice
from lm.ui import output
from lm.ui.flags import (
    config_overrides,
    define,
    define_config,
    define_json,
    define_trust,
    positional,
)
from lm.ui.output import print_json

_SHOWN_CHARACTERS = 120


def define_data(flags: FlagValues) -> None:
    text = "The address of a copy of a data folder, to fetch from in place of the origin."
    define(flags, "mirror", "", text)
    define_json(flags)


def run_data(flags: FlagValues, arguments: list[str]) -> None:
    """lm data: list the named data sets. lm data get NAME ...: fetch them into $LM_DATA_DIR."""
    action, *names = positional(flags, arguments) or ["list"]
    require(action not in DATA_SETS, f"To fetch {action}, run: lm data get {action}")
    require_choice("action", action, ("list", "get"))
    require(names or action == "list", f"Name a data set to get: {', '.join(DATA_SETS)}.")
    for name in names:
        require_choice("data set", name, DATA_SETS)
    if action == "get":
        for name in names:
            fetch_data_set(name, flags.mirror)
    entries = [_describe(DATA_SETS[name]) for name in names or DATA_SETS]
    if flags.json:
        print_json({"directory": str(data_dir()), "data_sets": entries})
        return
    print("\n".join(map(_paragraph, entries)), end="")
    if action == "list":
        print(f"\n`lm data get NAME` fetches one into {data_dir()}.")


def _describe(data_set: DataSet) -> dict[str, Any]:
    return {
        "name": data_set.name,
        "about": data_set.about,
        "credit": data_set.credit,
        "licence": data_set.licence,
        "directory": str(data_dir() / data_set.name),
        "fetched": is_fetched(data_set),
        "files": [
            {"name": f.name, "bytes": f.size, "sha256": f.sha256, "url": data_set.url(f)}
            for f in data_set.files
        ],
    }


def _paragraph(entry: dict[str, Any]) -> str:
    megabytes = sum(file["bytes"] for file in entry["files"]) / 1e6
    place = f"in {entry['directory']}" if entry["fetched"] else "not fetched"
    return (
        f"{entry['name']} ({megabytes:.1f} MB, {place})\n  {entry['about']}\n"
        f"  Credit: {entry['credit']}\n  Licence: {entry['licence']}\n"
    )


def define_tokenize(flags: FlagValues) -> None:
    define_config(flags, "text")
    for name, text in {
        "data": "A file, folder or glob. Short for --config.data.train.",
        "model": "A model whose tokenizer to use.",
        "text": "A text to show in pieces. Default: the beginning of the corpus.",
    }.items():
        define(flags, name, str, text)
    define_trust(flags)
    define_json(flags)


def run_tokenize(flags: FlagValues, arguments: list[str]) -> None:
    """Tokenizes a corpus into the cache, where `lm train` finds it, or shows how a text is cut up.

    The tokenizer is that of --model, or else is fitted to --data as training with --config would.
    """
    from lm.data import Corpus, tokenize_corpus
    from lm.problem import Setup
    from lm.problem.corpora import open_corpora, tokenize
    from lm.saved.loading import is_stored, open_stored

    overrides = config_overrides(flags, arguments)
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
        corpora = open_corpora(setup := Setup.of(config))
        corpus, (tokenizer, store, *_) = corpora.train, tokenize(setup, corpora)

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
