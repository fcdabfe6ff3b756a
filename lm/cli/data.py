"""The commands that fetch and prepare data."""

from typing import Any

from absl.flags import FlagValues

import lm
from lm.data import fetch_data_set
from lm.data.download import DATA_SETS, DataSet, data_dir, is_fetched
from lm.data.overlap import find_overlap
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
    for name, text in {
        "data": "For overlap: the evaluation file. Each line or record is an example.",
        "train": "For overlap: the training data.",
        "text_field": "The field of --data that holds its text.",
        "train_field": "The field of --train that holds its text.",
        "encoding": "That of any file that is not Unicode, such as windows-1250.",
    }.items():
        define(flags, name, "", text)
    define(flags, "n", 13, "For overlap: the words in an n-gram.")
    define(flags, "top", 10, "For overlap: how many of the most copied examples to show.")
    define_json(flags)


def run_data(flags: FlagValues, arguments: list[str]) -> None:
    """Lists the named data sets, fetches them into $LM_DATA_DIR, or measures contamination.

    usage: lm data [get NAME ... | overlap --data=FILE --train=FILES]
    """
    action, *names = positional(flags, arguments) or ["list"]
    require(action not in DATA_SETS, f"To fetch {action}, run: lm data get {action}")
    require_choice("action", action, ("list", "get", "overlap"))
    if action == "overlap":
        is_whole = flags.data and flags.train and not names
        require(is_whole, "Write: lm data overlap --data=EVALUATION_FILE --train=TRAINING_DATA")
        _print_overlap(flags)
        return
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


def _print_overlap(flags: FlagValues) -> None:
    fields = flags.text_field, flags.train_field
    found = find_overlap(flags.data, flags.train, flags.n, *fields, flags.top)
    figures = {name: value for name, value in vars(found).items() if name != "matches"}
    if flags.json:
        print_json(figures | {"matches": [match._asdict() for match in found.matches]})
        return
    output.print_table(figures.items())
    if found.matches:
        print("\nshare\tline\ttext")
    for share, file, line, text in found.matches:
        place = output.visible(f"{file}:{line}" if file else str(line))
        output.print_text(f"{share:.3f}\t{place}\t{output.visible(text[:_SHOWN_CHARACTERS])}")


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
    from lm.data import Corpus, TokenStore, tokenize_corpus
    from lm.problem import Setup, mixtures
    from lm.problem.corpora import open_corpora, tokenize
    from lm.saved.loading import is_stored, open_stored

    overrides = config_overrides(flags, arguments)
    stores: list[tuple[Corpus, TokenStore]] = []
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
            stores.append((corpus, tokenize_corpus(corpus, tokenizer)))
    else:
        given = {"data.train": flags.data} if flags.data else {}
        config = lm.load_config(flags.config, given | overrides)
        setup, remedy = (
            Setup.of(config),
            "Give --data to fit a tokenizer to, or --model to use its own.",
        )
        require(config.data.train or config.data.mix, remedy)
        if config.data.mix:
            mixed = mixtures.read(setup)
            sources, tokens = mixed.sources, mixtures.tokenize_sources(setup, mixed, None)
        else:
            sources = [open_corpora(setup)]
            tokens = [tokenize(setup, sources[0])]
        tokenizer = tokens[0].tokenizer
        stores = [(source.train, own.train) for source, own in zip(sources, tokens, strict=True)]

    figures: dict[str, Any] = {"kind": tokenizer.kind, "vocab_size": tokenizer.vocab_size}
    text = flags.text
    if stores:
        figures |= {
            "corpus": ", ".join(str(corpus) for corpus, _ in stores),
            "bytes": sum(corpus.summary.bytes for corpus, _ in stores),
            "tokens": sum(len(store) for _, store in stores),
            "documents": sum(len(store.starts) for _, store in stores),
            "directory": ", ".join(str(store.directory) for _, store in stores),
        }
        text = next(stores[0][0].chunks()).text[:_SHOWN_CHARACTERS] if text is None else text
    ids = tokenizer.encode(text).tolist()
    pieces = [tokenizer.piece(id) for id in ids]
    if flags.json:
        output.print_json(figures | {"text": text, "ids": ids, "pieces": pieces})
    else:
        output.print_table(figures.items())
        print(f"\n{output.visible(' '.join(pieces))}")
