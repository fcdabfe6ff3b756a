import bz2
import gzip
import itertools
import math
import random

import numpy as np
import pytest

import lm
from lm.classical import arpa, read_arpa, write_arpa
from lm.classical.arpa import open_arpa
from lm.classical.smoothing import SMOOTHINGS
from lm.data.formats.files import encoded_as
from lm.errors import UserError
from lm.text.fit import KINDS
from lm.text.plain import WordTokenizer
from support import made_up_prose

PROSE = made_up_prose(60)
LINES = [*made_up_prose(5, seed=1).splitlines(), PROSE.partition("\n")[0], "The gnu  ▁ 漢 </s>"]

ARPA = """\\data\\
ngram 1=5
ngram 2=3
ngram 3=1

\\1-grams:
-1.5\t<unk>\t0
-99\t<s>\t-0.5
-0.7\t</s>\t0
-0.4\ta\t-0.25
-0.6\tcafé\t-0.125

\\2-grams:
-0.2\t<s> a\t-0.0625
-0.3\ta café\t0
-0.1\tcafé </s>\t0

\\3-grams:
-0.05\t<s> a café

\\end\\
"""
LOG10 = {
    "a café": [-0.2, -0.05, -0.1],
    "a a": [-0.2, -0.0625 - 0.25 - 0.4, -0.25 - 0.7],
    "café new": [-0.5 - 0.6, -0.125 - 1.5, -0.7],
}
# As CMU's toolkit does, this describes the format in lines that look much like it.
PREAMBLE = """###
This is a 3-gram language model, based on a vocabulary of 4 words.
Beginning of data mark: \\data\\
ngram 1=nr            # number of 1-grams

\\1-grams:
p_1     wd_1 bo_wt_1

end of data mark: \\end\\

"""
DIALECTS = {
    "plain": ARPA.encode(),
    "srilm": ("\n" + ARPA.replace("\t0\n", "\n")).encode(),
    "kenlm": ("# Input file: x\n" + ARPA.replace("-99", "0").replace("-0.05", "-5e-2")).encode(),
    "cmu": (
        PREAMBLE + ARPA.replace("<unk>", "<UNK>").replace("\t", " ").replace("é\n", "é \n")
    ).encode(),
    "aligned": ARPA.replace("ngram ", "ngram  ").replace("=", "=   ").replace("\t", "  ").encode(),
    "no blank lines": ARPA.replace("\n\n", "\n").rstrip().encode(),
    "zero weight at the top": ARPA.replace("a café\n", "a café\t0\n").encode(),
    "windows": ARPA.replace("\n", "\r\n").encode("utf-8-sig"),
    "utf-16": ARPA.encode("utf-16"),
    "latin-1": ARPA.encode("latin-1"),
    "gzip": gzip.compress(ARPA.encode()),
    "bzip2": bz2.compress(ARPA.encode()),
}


@pytest.fixture
def read(tmp_path):
    def read(content):
        path = tmp_path / "model.arpa"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_arpa(path)

    return read


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(arpa, "READ_LINES", 4)
    monkeypatch.setattr(arpa, "WRITE_LINES", 50)


@pytest.mark.parametrize("dialect", DIALECTS)
def test_dialects(read, score, dialect):
    with encoded_as(dialect if dialect == "latin-1" else ""):  # One accent is too little to tell.
        model, tokenizer = read(DIALECTS[dialect])
    assert (model.order, tokenizer.vocab_size) == (3, 5)
    for line, expected in LOG10.items():
        assert score(model, tokenizer, line) / math.log(10) == pytest.approx(expected)
    assert model.score([[3, tokenizer.bos_id]], [[True, True]]) == -np.inf


@pytest.mark.parametrize("word", ["x\u00a0y", "\fx", "1.5", "\\end\\", "#", "x\u2028y"])
def test_odd_words(read, word):
    model, tokenizer = read(ARPA.replace("café", word))
    assert tokenizer.piece(4) == word
    assert model.score([[1, 3, 4]], [[True] * 3])[0, 1] == pytest.approx(-0.05 * math.log(10))


def test_with_no_unknown_word_a_new_one_has_no_probability(read, score):
    closed = read(ARPA.replace("-1.5\t<unk>\t0\n", "").replace("1=5", "1=4"))
    expected = [-1.1, -math.inf, -0.7]
    assert score(*closed, "café new") / math.log(10) == pytest.approx(expected)


def test_a_file_with_no_sentence_marks(read, score, tmp_path):
    model, tokenizer = read("\\data\\\nngram 1=2\n\\1-grams:\n-1 a\n-2 b\n\\end\\\n")
    assert score(model, tokenizer, "b a") / math.log(10) == pytest.approx([-2, -1, -math.inf])
    assert open_arpa(next(tmp_path.glob("*.arpa"))).reading["split"] == "file"


@pytest.mark.parametrize("seed", range(10))
def test_pruned_and_unsorted_files_follow_the_back_off_rule(read, seed):
    rng = random.Random(seed)
    every = {n: list(itertools.product("abc", repeat=n)) for n in (1, 2, 3, 4)}
    kept = {n: rng.sample(every[n], 3 if n == 1 else rng.randrange(3**n // 2)) for n in every}
    probs = {ngram: -rng.random() for n in kept for ngram in kept[n]}
    weights = {ngram: rng.uniform(-1, 1) for ngram in probs if len(ngram) < 4}
    lines = ["\\data\\", *(f"ngram {n}={len(kept[n])}" for n in kept)]
    for n in kept:
        lines.append(f"\\{n}-grams:")
        lines += [f"{probs[g]} {' '.join(g)} {weights.get(g, '')}" for g in kept[n]]
    model, tokenizer = read("\n".join([*lines, "\\end\\"]))

    def rule(ngram):
        return probs[ngram] if ngram in probs else weights.get(ngram[:-1], 0) + rule(ngram[1:])

    rows = np.array([tokenizer.encode(" ".join(ngram)) for ngram in every[4]])
    mask = np.ones(rows.shape, bool)
    expected = np.array([[rule(g[:end]) for end in (2, 3, 4)] for g in every[4]]) * math.log(10)
    np.testing.assert_allclose(model.score(rows, mask), expected, atol=1e-5)
    stepped = model.start(rows[:, :3], mask[:, :3], 4)[0][np.arange(len(rows)), rows[:, 3]]
    np.testing.assert_allclose(stepped, expected[:, -1], atol=1e-5)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("2=3", "2=4", "line 18: the 2-grams end here after 3, but line 3 declares 4"),
        ("2=3", "2=2", "line 18: the 2-grams end here after 3, but line 3 declares 2"),
        ("3=1", "3=999999999999999", "line 21: the 3-grams end here after 1"),
        ("ngram 2=3\n", "", "line 3: expected ngram 2=COUNT"),
        ("ngram 3=1\n", "", "line 13: .* no higher order is declared"),
        ("\\2-grams:", "\\3-grams:", r"line 13: expected \\2-grams:"),
        ("\\end\\", "\\4-grams:", r"line 21: expected \\end"),
        ("-0.3\t", "-0,3\t", "line 15: '-0,3' is not a log-probability"),
        ("-0.3\t", "nan\t", "line 15: 'nan' is not a log-probability"),
        ("-0.3\t", "0.3\t", "line 15: '0.3' is not a log-probability"),
        ("-0.125", "inf", "line 11: 'inf' .* not a back-off weight"),
        ("a café\t0", "a", "line 15: expected a log-probability, 2 word"),
        ("a café\t0", "a café a", "line 15: 'a' follows a 2-gram"),
        ("a café\t0", "a tea\t0", "line 15: 'tea' is not among the 1-grams"),
        ("café </s>", "<s> a", "line 16: this 2-gram is listed twice"),
        ("-1.5\t<unk>", "-1.5\ta", "line 10: this 1-gram is listed twice"),
        ("\\data\\", "iARPA\n\\data\\", "line 1: .*compile-lm"),
        ("\\data\\", "", "no .data. line"),
    ],
)
def test_a_malformed_file_names_its_line(read, old, new, message):
    with pytest.raises(UserError, match=message) as error:
        read(ARPA.replace(old, new))
    assert "model.arpa" in str(error.value)


def test_a_file_cut_off_anywhere_names_its_last_line(read):
    for size in range(1, len(ARPA) - 1):
        with pytest.raises(UserError, match=f"line {len(ARPA[:size].splitlines())}: "):
            read(ARPA[:size])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "Give a whole ARPA file"),
        (DIALECTS["gzip"][:-30], "cut off"),
        (bytes(range(256)), "binary"),
        (b"mmap lm ... format version 5\n" + bytes(99), "KenLM's binary"),
    ],
)
def test_files_that_are_not_whole_text(read, content, message):
    with pytest.raises(UserError, match=message):
        read(content)


def test_a_missing_file(tmp_path):
    with pytest.raises(UserError, match=r"nothing\.arpa"):
        read_arpa(tmp_path / "nothing.arpa")


@pytest.mark.parametrize(
    "settings",
    [
        *({"smoothing": name, "order": order} for name in SMOOTHINGS for order in (1, 3)),
        *({"kind": kind, "split": "file"} for kind in KINDS),
        {"lowercase": True},
        {"order": 15},
    ],
    ids=str,
)
def test_an_exported_model_reads_back_the_same(fit, score, tmp_path, settings):
    model, tokenizer = fit(PROSE, **settings)
    write_arpa(model, tokenizer, tmp_path / "model.arpa")
    copy, copied_tokenizer = read_arpa(tmp_path / "model.arpa")
    assert copied_tokenizer.digest == tokenizer.digest
    assert (copy.order, copy.parameters) == (model.order, model.parameters)
    for line in LINES:
        expected = score(model, tokenizer, line)
        np.testing.assert_array_equal(score(copy, copied_tokenizer, line), expected)


@pytest.mark.parametrize("split", ["lines", "file"])
def test_a_file_that_does_not_say_reads_lines_if_it_has_seen_one_end(fit, tmp_path, split):
    write_arpa(*fit(PROSE, split, kind="words"), path := tmp_path / "model.arpa")
    assert path.read_text().startswith("\\data\\")
    assert open_arpa(path).reading["split"] == split


def test_a_file_says_how_its_model_reads_a_text(fit, tmp_path):
    reading = {"split": "file", "text_field": "Año & 1%", "markers": "text"}
    write_arpa(*fit(PROSE, "lines", order=1), tmp_path / "model.arpa", **reading)
    assert open_arpa(tmp_path / "model.arpa").reading == reading


@pytest.mark.parametrize("order", [1, 3])
def test_a_default_run_and_its_export_have_one_perplexity(tmp_path, order):
    (text := tmp_path / "book.txt").write_text(made_up_prose(200))
    config = lm.load_config("text:ngram")
    config.data.train, config.model.order = str(text), order
    lm.train(config, tmp_path / "run")
    lm.export(tmp_path / "run", tmp_path / "model.arpa")
    run, exported = (lm.evaluate(lm.load(tmp_path / name), text) for name in ("run", "model.arpa"))
    assert (exported.perplexity, exported.tokens) == (run.perplexity, run.tokens)


def test_a_name_that_ends_in_gz_is_gzipped(fit, tmp_path):
    for name in ("m.arpa", "m.arpa.gz"):
        write_arpa(*fit(PROSE), tmp_path / name)
    plain, packed = ((tmp_path / name).read_bytes() for name in ("m.arpa", "m.arpa.gz"))
    assert gzip.decompress(packed) == plain


@pytest.mark.parametrize("kind", ["chars", "bpe"])
def test_pieces_that_lost_their_tokenizer_are_not_silently_words(fit, read, tmp_path, caplog, kind):
    write_arpa(*fit(PROSE, kind=kind), tmp_path / "pieces.arpa")
    lines = (tmp_path / "pieces.arpa").read_text().splitlines(keepends=True)
    with pytest.raises(UserError, match=r"tokenizer in the comments .* is damaged"):
        read("".join(lines[:1] + lines[2:]))
    with pytest.raises(UserError, match="does not have"):
        read("".join(lines).replace("▁", "_"))
    assert read("".join(line for line in lines if line[0] != "#"))[1].kind == "words"
    assert "already cut" in caplog.text


def test_a_refused_export_harms_nothing(fit, tmp_path):
    path = tmp_path / "model.arpa"
    path.write_text("older")
    model, tokenizer = fit(PROSE)
    for arguments, message in [
        ((*fit(PROSE, smoothing="additive", pseudocount=1e-120), tmp_path / "new"), "means zero"),
        ((model, tokenizer, path), "already exists"),
        ((model, WordTokenizer(["a"]), path), "its own tokenizer"),
        ((model, tokenizer, tmp_path), "is a folder"),
        ((model, tokenizer, tmp_path / "model.arpa.xz"), "plain or gzipped"),
    ]:
        with pytest.raises(UserError, match=message):
            write_arpa(*arguments)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["older"]
