import concurrent.futures
import errno
import gzip
import os
import shutil
import tracemalloc

import numpy as np
import pytest

from lm.data import Corpus, TokenStore, store, tokenize_corpus
from lm.data.cache import RunTokens
from lm.errors import UserError
from lm.storage import cache_dir
from lm.text import ByteTokenizer, fit_tokenizer
from lm.text.plain import WordTokenizer
from support import made_up_prose

TEXT = made_up_prose(1000)


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("LM_CACHE_DIR", str(tmp_path / "cache"))


@pytest.fixture(scope="module")
def bpe():
    return fit_tokenizer([TEXT], len(TEXT))


class Counting(ByteTokenizer):
    calls = 0

    def encode(self, text):
        self.calls += 1
        return super().encode(text)


def everything(tokens):
    return tokens.read(0, len(tokens)).tolist()


def test_lines_across_shards(monkeypatch):
    monkeypatch.setattr(store, "SHARD_TOKENS", 1000)
    monkeypatch.setattr(store, "_RESIDENT_BYTES", 0)
    tokens = tokenize_corpus(Corpus.from_text(TEXT, "lines"), ByteTokenizer())
    expected = [ByteTokenizer.eos_id if byte == ord("\n") else byte for byte in TEXT.encode()]
    assert len(list(tokens.directory.glob("tokens-*"))) > 30
    assert everything(tokens) == expected
    assert tokens.starts.tolist() == [0, *np.cumsum([len(s) for s in TEXT.splitlines(True)])[:-1]]
    for start, stop in np.random.default_rng(0).integers(0, len(TEXT) + 5000, (100, 2)):
        assert tokens.read(start, stop).tolist() == expected[start:stop]
    assert (tokens.read(0, 1).dtype, tokens.starts.dtype) == (np.int32, np.int64)


def test_chunks_do_not_change_the_segmentation(bpe):
    tokens = tokenize_corpus(Corpus.from_text(TEXT), bpe)
    assert everything(tokens) == bpe.encode(TEXT).tolist()
    assert tokens.starts.tolist() == [0]


def test_wide_ids_and_chunks_with_no_tokens(tmp_path):
    words = WordTokenizer([f"w{number}" for number in range(70_000)])
    for name, text in {"a": "w0", "b": "\n", "c": " " * 20_000 + "w69999 w1"}.items():
        (tmp_path / f"{name}.txt").write_text(text)
    tokens = tokenize_corpus(Corpus(tmp_path / "*.txt"), words)
    assert (everything(tokens), tokens.starts.tolist()) == ([3, 70_002, 4], [0, 1])


def test_found_again_by_content_and_tokenizer(tmp_path):
    first = tokenize_corpus(Corpus.from_text(TEXT), ByteTokenizer())
    (tmp_path / "a.gz").write_bytes(gzip.compress(TEXT.replace("\n", "\r\n").encode("utf-16")))
    again = tokenize_corpus(Corpus(tmp_path / "a.gz"), tokenizer := Counting(), seed=5)
    assert (again.directory, again.digest, tokenizer.calls) == (first.directory, first.digest, 0)
    others = [
        tokenize_corpus(Corpus.from_text(TEXT + "x"), ByteTokenizer()),
        tokenize_corpus(Corpus.from_text(TEXT, "lines"), ByteTokenizer()),
        tokenize_corpus(Corpus.from_text(TEXT), ByteTokenizer(lowercase=True)),
    ]
    assert len({tokens.directory for tokens in [first, *others]}) == 4


def test_sampled_copies(bpe, monkeypatch, tmp_path):
    corpus = Corpus.from_text(TEXT[:2000])
    tokens = tokenize_corpus(corpus, bpe, 0.3, samples=3, seed=1)
    copies = np.split(tokens.read(0, len(tokens)), tokens.starts[1:])
    assert [bpe.decode(copy) for copy in copies] == [TEXT[:2000]] * 3
    assert len({copy.tobytes() for copy in copies}) == 3
    assert tokenize_corpus(corpus, bpe, 0.3, samples=3, seed=2).digest != tokens.digest
    monkeypatch.setenv("LM_CACHE_DIR", str(tmp_path / "elsewhere"))
    assert tokenize_corpus(corpus, bpe, 0.3, samples=3, seed=1).digest == tokens.digest


@pytest.mark.parametrize("name", ["tokens-000000.bin", "starts.bin", "store.json"])
@pytest.mark.parametrize("harm", ["flip", "cut", "empty", "delete"])
def test_damage_is_rebuilt(name, harm):
    corpus = Corpus.from_text(TEXT[:999], "lines")
    tokens = tokenize_corpus(corpus, ByteTokenizer())
    expected, path = (everything(tokens), tokens.starts.tolist()), tokens.directory / name
    data = bytearray(path.read_bytes())
    data[-8] ^= 1
    path.unlink()
    if harm != "delete":
        path.write_bytes({"flip": data, "cut": data[:-8], "empty": b""}[harm])
    with pytest.raises(UserError, match=r"damaged|missing"):
        TokenStore(tokens.directory)
    tokens = tokenize_corpus(corpus, ByteTokenizer())
    assert (everything(tokens), tokens.starts.tolist()) == expected


def test_an_interrupted_build_leaves_nothing_to_trust():
    class Interrupted(Counting):
        def encode(self, text):
            if self.calls == 2:
                raise KeyboardInterrupt
            return super().encode(text)

    with pytest.raises(KeyboardInterrupt):
        tokenize_corpus(Corpus.from_text(TEXT), Interrupted())
    assert not list(cache_dir().rglob("*.bin"))
    directory = tokenize_corpus(Corpus.from_text(TEXT), ByteTokenizer()).directory
    directory.rename(directory.with_suffix(".partial"))  # As a kill just before the end leaves it.
    tokens = tokenize_corpus(Corpus.from_text(TEXT), ByteTokenizer())
    assert everything(tokens) == list(TEXT.encode())
    assert not list(cache_dir().rglob("*.partial"))


def test_rivals_build_once():
    corpus, tokenizers = Corpus.from_text(TEXT * 5, "lines"), [Counting() for _ in range(4)]
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        stores = list(pool.map(lambda tokenizer: tokenize_corpus(corpus, tokenizer), tokenizers))
    assert sorted(tokenizer.calls for tokenizer in tokenizers) == [0, 0, 0, 5000]
    assert len({tokens.digest for tokens in stores}) == 1


def test_an_unwritable_cache_names_the_remedy(tmp_path):
    (tmp_path / "cache").write_text("a file is in the way")
    with pytest.raises(UserError, match="Set LM_CACHE_DIR"):
        tokenize_corpus(Corpus.from_text(TEXT), ByteTokenizer())


@pytest.mark.parametrize(
    ("unit", "count", "split"),
    [
        ("some words ", 200_000, "file"),
        ("中文没有空格", 120_000, "lines"),
        ("ab\n", 10_000, "lines"),
    ],
    ids=["one long line", "no spaces", "short lines"],
)
def test_memory_does_not_grow_with_the_corpus(tmp_path, monkeypatch, unit, count, split):
    if "\n" in unit:  # Tracing is slow for each line, so shrink the buffers and not the ratio.
        monkeypatch.setattr("lm.data.formats.compression.BLOCK_BYTES", 4096)
        monkeypatch.setattr("lm.data.corpus._BATCH_BYTES", 4096)
        monkeypatch.setattr("lm.data.cache._BULK_BYTES", 4096)
        monkeypatch.setattr("lm.data.chunking._HEAD_CHARACTERS", 4096)
        monkeypatch.setattr("lm.data.copies._BATCH_DOCUMENTS", 512)
    monkeypatch.setattr("lm.data.corpus._REMEMBERED_BYTES", 0)  # A smaller corpus is held whole.
    peaks = []
    for times in (1, 6):
        (tmp_path / "a.txt").write_bytes(unit.encode() * count * times)
        tracemalloc.start()
        train, _ = Corpus(tmp_path / "a.txt", split).hold_out()
        tokens = tokenize_corpus(train, ByteTokenizer())
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
        assert len(tokens) == train.summary.bytes
    assert peaks[1] < 1.25 * peaks[0]


def test_a_document_with_no_ids_is_dropped_at_any_place_in_a_batch(tmp_path):
    batches = [([], [0]), ([5, 6], [0, 0, 2]), ([], [0]), ([7], []), ([8, 9], [1, 2])]
    arrays = [(np.array(ids, np.int32), np.array(starts, np.int64)) for ids, starts in batches]
    assert store.write_store(tmp_path / "tokens", arrays, 10) == 5
    assert store.TokenStore(tmp_path / "tokens").starts.tolist() == [0, 2, 4]


@pytest.mark.parametrize("error", [ConnectionResetError(), PermissionError(errno.EACCES, "", "a")])
def test_a_failure_to_read_the_corpus_is_not_blamed_on_the_cache(error):
    class Failing(ByteTokenizer):
        def encode(self, text):
            raise error

    with pytest.raises(type(error)):
        tokenize_corpus(Corpus.from_text(TEXT), Failing())


def test_a_store_that_cannot_be_mapped_is_not_deleted_as_damaged(monkeypatch):
    def no_memory(path):
        raise OSError(errno.ENOMEM, "Cannot allocate memory")

    tokenize_corpus(Corpus.from_text(TEXT), ByteTokenizer())
    monkeypatch.setattr(store, "_map", no_memory)
    with pytest.raises(OSError, match="memory"):
        tokenize_corpus(Corpus.from_text(TEXT), tokenizer := Counting())
    assert not tokenizer.calls


def test_a_runs_tokens_take_no_room_outlive_the_cache_and_move_with_the_run(tmp_path):
    def start(workdir):
        kept, tokenizer = RunTokens(workdir), Counting()
        with kept.in_use():
            tokens = tokenize_corpus(Corpus.from_text(TEXT), tokenizer)
        kept.save()
        assert everything(tokens) == list(TEXT.encode())
        return tokenizer.calls > 0

    assert start(tmp_path / "run")
    [shard] = tmp_path.glob("run/tokens/*/tokens-*")
    assert shard.samefile(*cache_dir().glob("tokens/*/tokens-*"))
    shutil.rmtree(cache_dir())
    moved = (tmp_path / "run").rename(tmp_path / "moved")
    assert not start(moved)
    next(moved.glob("tokens/*/store.json")).unlink()  # As a kill during the copy leaves it.
    assert start(moved)
    shutil.rmtree(cache_dir())
    assert not start(moved)


def readers(folder):
    """The rights that the group and others have on a store."""
    return {path.stat().st_mode & 0o044 for path in [folder, *folder.iterdir()]}


@pytest.fixture
def usual_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


@pytest.mark.parametrize(
    ("file", "folder", "rights"),
    [(0o644, 0o755, 0o044), (0o640, 0o755, 0o040), (0o600, 0o755, 0), (0o644, 0o700, 0)],
)
def test_tokens_are_as_readable_as_their_text(tmp_path, usual_umask, file, folder, rights):
    (tmp_path / "texts").mkdir(folder)
    (tmp_path / "texts/a.txt").write_text(TEXT)
    (tmp_path / "texts/a.txt").chmod(file)
    with (kept := RunTokens(tmp_path / "run")).in_use():
        tokens = tokenize_corpus(Corpus(tmp_path / "texts"), ByteTokenizer())
    kept.save()
    assert readers(tokens.directory) == readers(*tmp_path.glob("run/tokens/*")) == {rights}
    (tmp_path / "texts/a.txt").chmod(0o600)  # What was cached before is closed when it is used.
    assert readers(tokenize_corpus(Corpus(tmp_path / "texts"), ByteTokenizer()).directory) == {0}


def test_the_cache_keeps_to_its_size_and_keeps_what_is_open(monkeypatch):
    def cached(letter):
        return tokenize_corpus(Corpus.from_text(letter * 5000), ByteTokenizer())  # 10 kB.

    monkeypatch.setenv("LM_CACHE_GB", "0.000035")
    in_use = cached("a")
    folders = {"a": in_use.directory} | {letter: cached(letter).directory for letter in "bc"}
    for age, letter in enumerate("cba"):
        os.utime(folders[letter], (1000 - age, 1000 - age))
    cached("b")
    folders["d"] = cached("d").directory
    assert [letter for letter, folder in folders.items() if folder.exists()] == list("abd")
    monkeypatch.setenv("LM_CACHE_GB", "0")
    del in_use
    assert everything(cached("e")) == list(b"e" * 5000)
    assert not any(folder.exists() for folder in folders.values())
    monkeypatch.setenv("LM_CACHE_GB", "20GB")
    with pytest.raises(UserError, match="LM_CACHE_GB is 20GB"):
        cached("f")
