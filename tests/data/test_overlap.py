"""`lm data overlap`, against sets of n-grams."""

import json
import random
import tracemalloc

import pytest

from lm.data import Corpus, overlap
from lm.data.overlap import find_overlap
from support import call_lm, made_up_prose


@pytest.mark.parametrize("n", [1, 3, 6])
def test_the_counts_are_those_of_brute_force(tmp_path, monkeypatch, n):
    monkeypatch.setattr(overlap, "WORDS_AT_ONCE", 1000)
    rng = random.Random(n)
    texts = [rng.choices(["a", "b", "c", "dd"], k=rng.randrange(1, 10)) for _ in range(150)]
    train, examples = [*texts[:80], ["b", "a"] * 6000], [*texts[80:], ["new"]]
    known = {tuple(d[i : i + k]) for d in train for k in range(1, n + 1) for i in range(len(d))}
    found = [
        [tuple(words[i : i + n]) in known for i in range(max(len(words) - n, 0) + 1)]
        for words in examples
    ]
    (tmp_path / "test.txt").write_text("".join(", ".join(e).upper() + "\n\n" for e in examples))
    result = find_overlap(tmp_path / "test.txt", Corpus.from_records(list(map(" ".join, train))), n)
    assert (result.examples, result.examples_found) == (len(found), sum(map(any, found)))
    assert (result.ngrams, result.ngrams_found) == (sum(map(len, found)), sum(map(sum, found)))


def test_a_passage_is_found_across_lines_chunks_and_blocks_and_in_any_script(tmp_path):
    words = [f"w{number}" for number in range(100_000)]
    (tmp_path / "train.txt").write_text("\n".join(words) + " 我们在这里研究语言模型的数据污染问题")
    examples = [" ".join(words), "nothing like it", "在这里研究语言模型的数据污染"]
    (tmp_path / "test.jsonl").write_text("".join(json.dumps({"q": e}) + "\n" for e in examples))
    files = f"--data={tmp_path}/test.jsonl", f"--train={tmp_path}/train.txt", "--text_field=q"
    result = json.loads(call_lm("data", "overlap", *files, "--json").stdout)
    assert (result["ngrams"], result["ngrams_found"]) == (99_988 + 1 + 2, 99_988 + 2)
    assert [(match["line"], match["share"]) for match in result["matches"]] == [(1, 1), (3, 1)]
    assert "1.000\t3\t在这里" in call_lm("data", "overlap", *files).stdout
    assert "--train=" in call_lm("data", "overlap", files[0], status=2).stderr


def test_memory_does_not_grow_with_the_training_data(tmp_path, monkeypatch):
    monkeypatch.setattr(overlap, "_FILTER_BITS", 10)
    (tmp_path / "test.txt").write_text(made_up_prose(10))
    peaks = []
    for copies in (1, 8):
        (tmp_path / "train.txt").write_text(("x" * 60 + " ") * 20_000 * copies)
        tracemalloc.start()
        find_overlap(tmp_path / "test.txt", Corpus(tmp_path / "train.txt"))
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.5 * peaks[0]
