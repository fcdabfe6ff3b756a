"""word2vec on Debian's dict-gcide, beside gensim with the same text and settings.

    apt-get download dict-gcide && dpkg-deb -x dict-gcide_*.deb gcide
    python benchmarks/word2vec.py gcide/usr/share/dictd/gcide.dict.dz DIR [--methods=skipgram,cbow]

Each side takes a few minutes of one core for each method, and what is already in DIR is not trained
again. Exits 1 if lm is more than 0.03 below gensim on WordSim-353 or on the analogies.
"""

import gzip
import re
from pathlib import Path

from absl import app, flags, logging
from ml_collections import ConfigDict

import lm
from lm.data.download import data_path
from lm.data.formats.vector_files import write_vectors
from lm.experiment import load_word_vectors
from lm.inference import WordVectors
from lm.tasks.word2vec import METHODS
from lm.training import MeshShape, cpu
from lm.ui.output import print_table

TOLERANCE = 0.03

CHOSEN = flags.DEFINE_list("methods", list(METHODS), "Which to train.")
SEED = flags.DEFINE_integer("seed", 0, "Of both sides.")


def write_corpus(dictionary: str, train: Path, valid: Path) -> None:
    """A paragraph to a line, in lower-case letters, less source tags and pronunciations."""
    with gzip.open(dictionary, "rt", encoding="ascii", errors="ignore") as file:
        text = re.sub(r"\[1913 Webster\]|\\[^\\\n]*\\", " ", file.read()).lower()
    paragraphs = (" ".join(re.findall("[a-z]+", part)) for part in text.split("\n\n"))
    lines = [f"{paragraph}\n" for paragraph in paragraphs if paragraph]
    train.write_text("".join(line for number, line in enumerate(lines) if number % 100))
    valid.write_text("".join(lines[::100]))


def gensim_vectors(config: ConfigDict, path: Path) -> WordVectors:
    from gensim.models import Word2Vec

    if not path.exists():
        model = Word2Vec(
            corpus_file=config.data.train,
            sg=config.model.method == "skipgram",
            vector_size=config.model.width,
            negative=config.model.negatives,
            window=config.data.window,
            sample=config.data.subsample,
            min_count=config.tokenizer.min_count,
            epochs=int(config.train.epochs),
            seed=config.seed,
            workers=1,
        )
        write_vectors(model.wv.index_to_key, model.wv.vectors, path)
    return load_word_vectors(path)


def measure(vectors: WordVectors) -> list[float]:
    names = ("wordsim353.tsv", "questions-words.txt", "simlex999.txt")
    scores = (vars(vectors.evaluate(data_path(f"word_similarity/{name}"))) for name in names)
    return [score["spearman" if "spearman" in score else "accuracy"] for score in scores]


def main(argv: list[str]) -> int:
    if len(argv) != 3:
        raise app.UsageError("Name gcide.dict.dz, and a folder to work in.")
    logging.set_verbosity(logging.ERROR)
    cpu.set_up(MeshShape())
    folder, rows, behind = Path(argv[2]), [], False
    folder.mkdir(parents=True, exist_ok=True)
    train, valid = folder / "train.txt", folder / "valid.txt"
    write_corpus(argv[1], train, valid)
    data = {"data.train": str(train), "data.valid": str(valid), "data.split": "lines"}
    for method in CHOSEN.value:
        config = lm.load_config(f"word2vec:{method}", data | {"seed": SEED.value})
        run = lm.train(config, folder / f"{method}-{SEED.value}")
        ours = measure(lm.load(run.workdir))
        theirs = measure(gensim_vectors(config, folder / f"{method}-{SEED.value}-gensim.txt"))
        rows += [(method, "lm", *ours), (method, "gensim", *theirs)]
        behind |= ours[0] < theirs[0] - TOLERANCE or ours[1] < theirs[1] - TOLERANCE
    print_table(rows, ("method", "trained by", "WordSim-353", "analogies", "SimLex-999"))
    return int(behind)


if __name__ == "__main__":
    app.run(main)
