"""Masked language models and sentence encoders, as a user runs them."""

import json
import random

import numpy as np
import pytest
from tiny_models import write_model

import lm
from lm.data.batches.texts import frame_texts
from lm.experiment import load_embedder, load_word_vectors
from lm.saved.loading import open_stored
from lm.text import ByteTokenizer
from support import call_lm, data_file, hub_model

NOISES = {"cat": "mews", "dog": "barks", "cow": "moos", "owl": "hoots"}


def train(config, workdir, status=0, **keys):
    flags = [f"--config.{key.replace('__', '.')}={value}" for key, value in keys.items()]
    return call_lm("train", f"--config={config}", f"--workdir={workdir}", *flags, status=status)


@pytest.fixture(scope="module")
def masked(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("masked"), random.Random(0)
    animals = rng.choices(list(NOISES), k=400)
    (folder / "text.txt").write_text("".join(f"the {a} {NOISES[a]}\n" for a in animals))
    data = {"data__train": folder / "text.txt", "data__split": "lines", "data__context": 6}
    model = {"model__width": 16, "model__layers": 1, "tokenizer__kind": "words"}
    pace = {"optimizer__name": "adam", "optimizer__learning_rate": 0.03, "train__batch_size": 128}
    train("masked_lm", folder / "run", **data, **model, **pace, train__steps=60)
    return folder / "run"


def test_a_gap_is_filled_from_either_side(masked):
    lines = "the [MASK] barks\n\nthe owl <mask>\n[mask] [MASK] moos\n"
    done = call_lm(
        "predict", f"--model={masked}", "--input=-", "--json", "--guesses=2", input=lines
    )
    rows = list(map(json.loads, done.stdout.splitlines()))
    assert [row["text"] for row in rows[:3]] == ["the dog barks", "", "the owl hoots"]
    assert [list(map(len, row["masks"])) for row in rows] == [[2], [], [2], [2, 2]]
    assert 0.5 < rows[0]["masks"][0][0]["probability"] <= 1
    assert "the first is 2" in done.stderr


@pytest.mark.parametrize(
    ("line", "message"), [("the cat", "No input has a gap"), ("the " * 9 + "[MASK]", "at most 6")]
)
def test_what_cannot_be_filled_is_refused(masked, line, message):
    done = call_lm("predict", f"--model={masked}", "--input=-", input=line, status=2)
    assert message in done.stderr


def test_eval_measures_guesses_on_text_and_vectors_on_pairs(masked, tmp_path):
    flags = ["eval", f"--model={masked}", "--json"]
    scores = json.loads(call_lm(*flags, f"--data={masked.parent / 'text.txt'}").stdout)
    assert scores["tokens"] == pytest.approx(0.15 * 1200, abs=30)
    assert scores["accuracy"] > 0.9 and 0 < scores["loss"] < 0.4
    (tmp_path / "pairs.csv").write_text("the cat,the cat,5\r\nthe cat,dog barks,0\r\n")
    scores = json.loads(call_lm(*flags, f"--data={tmp_path / 'pairs.csv'}").stdout)
    assert scores["spearman"] == pytest.approx(1)


def test_any_network_has_word_vectors(masked):
    vectors, model = load_word_vectors(masked), lm.load(masked)
    assert set(vectors.words) == {"the", *NOISES, *NOISES.values()}
    (id,) = model.encoder.tokenizer.encode("owl")
    np.testing.assert_array_equal(vectors.embed(["owl"])[0], model.params["body"]["embedding"][id])


@pytest.mark.parametrize("family", ["gpt2", "t5"])
def test_so_has_an_imported_one(tmp_path, family):
    (folder := tmp_path / "model").mkdir()
    write_model(folder, family)
    call_lm("export", f"--model={folder}", "--format=glove", f"--output={tmp_path / 'v.txt'}")
    stored, vectors = open_stored(folder), lm.load(tmp_path / "v.txt")
    table = np.asarray(stored.params.get("decoder", stored.params)["embedding"])
    np.testing.assert_array_equal(vectors.embed(["q"]), table[stored.tokenizer.encode("q")[-1:]])


def test_contrast_goes_on_from_a_masked_model_and_serves_a_search(masked, tmp_path):
    rows = [f"{animal},{noise},5\n{animal},the,0\n" for animal, noise in NOISES.items()]
    (pairs := tmp_path / "pairs.csv").write_text("".join(rows))
    keys = {"init": masked, "data__train": pairs, "data__valid": pairs, "train__batch_size": 4}
    done = train(
        "contrast", tmp_path / "run", **keys, train__steps=15, optimizer__learning_rate=0.05
    )
    assert "the 4 of 8 pairs with a score of 3.75 or more" in done.stderr
    (tmp_path / "noises.txt").write_text("\n".join(NOISES.values()))
    index, corpus = f"--index={tmp_path / 'index'}", f"--corpus={tmp_path / 'noises.txt'}"
    call_lm("search", f"--model={tmp_path / 'run'}", corpus, index)
    found = call_lm("search", index, "--input=-", "--json", input="\n".join(NOISES)).stdout
    assert [json.loads(row)["hits"][0]["text"] for row in found.splitlines()] == [*NOISES.values()]
    refusal = call_lm("search", index, f"--model={masked}", "--query=cat", status=2)
    assert "another model" in refusal.stderr

    refusal = train("contrast", tmp_path / "other", **keys, train__microbatches=2, status=2)
    assert "train.microbatches=1" in refusal.stderr
    assert (
        "not a word2vec run" in train("word2vec", tmp_path / "other", init=masked, status=2).stderr
    )


def test_a_sentence_vector_does_not_depend_on_its_batch(masked):
    encoder = load_embedder(masked)
    together = encoder.embed(["the owl hoots", "cat", "", "cat"])
    np.testing.assert_allclose(together[[1, 3]], [encoder.embed(["cat"])[0]] * 2, atol=1e-6)
    assert np.abs(together[0] - together[1]).max() > 0.01


def test_a_long_text_keeps_its_frame_and_the_cut_is_reported(caplog):
    framed = frame_texts(ByteTokenizer(), ["abcd", "ab", "a"], longest=4)
    assert [ids.tolist() for ids in framed] == [[256, 97, 98, 257]] * 2 + [[256, 97, 257]]
    assert "1 of 3 texts have over 4 tokens" in caplog.text


@pytest.mark.hub
@pytest.mark.data
def test_minilm_gives_its_published_figure_on_stsb(tmp_path, full):
    """Or, on every eighth pair, the figure that transformers gives with mean pooling."""
    stride, expected = (1, 0.8203) if full else (8, 0.8140)
    model = hub_model("sentence-transformers/all-MiniLM-L6-v2")
    pairs = data_file("stsb/stsb-en-test.csv").read_bytes().splitlines()[::stride]
    (tmp_path / "pairs.csv").write_bytes(b"\n".join(pairs))
    done = call_lm("eval", f"--model={model}", f"--data={tmp_path / 'pairs.csv'}", "--json")
    assert json.loads(done.stdout)["spearman"] == pytest.approx(expected, abs=0.0005)
