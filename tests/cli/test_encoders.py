"""Masked language models and sentence encoders, as a user runs them."""

import json
import random

import numpy as np
import pytest
from tiny_models import sentence_model, write_json, write_model

import lm
import lm.inference
from lm.classical.archive import save_arrays
from lm.data.batches.texts import Prompts, cut_passages, pair_batches
from lm.experiment import load_embedder, load_word_vectors
from lm.saved.loading import open_stored
from lm.storage import as_path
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
    data["data__valid"] = data["data__train"]  # Or one of its four lines would be held out.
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


def test_a_text_that_is_cut_keeps_its_frame_and_that_is_reported(caplog):
    with caplog.at_level("INFO", "lm"):
        framed = cut_passages(["abcd", "ab", "a"], ByteTokenizer(), 4, "cut").tokens
    assert [ids.tolist() for ids in framed] == [[256, 97, 98, 257]] * 2 + [[256, 97, 257]]
    assert "1 of 3 texts have over 4 tokens" in caplog.text


def vectors_of(model, texts, *flags):
    done = call_lm("embed", f"--model={model}", "--input=-", *flags, input="\n".join(texts))
    return np.loadtxt(done.stdout.splitlines())


def test_a_long_text_is_the_mean_of_its_passages_unless_it_is_cut(masked, tmp_path):
    start, ends = "the cat mews the", ["dog barks the dog", "owl hoots the owl"]
    texts = [f"{start} {end}" for end in ends]
    first, *others = vectors_of(masked, [start, *ends])
    np.testing.assert_allclose(vectors_of(masked, texts), (first + others) / 2, atol=1e-5)
    np.testing.assert_allclose(vectors_of(masked, texts, "--too_long=cut"), [first] * 2, atol=1e-5)

    (corpus := tmp_path / "corpus.txt").write_text("\n".join(texts))
    for how, number in [("split", 2), ("cut", 1)]:
        index = f"--index={tmp_path / how}"
        call_lm("search", f"--model={masked}", f"--corpus={corpus}", index, f"--too_long={how}")
        best = json.loads(call_lm("search", index, f"--query={texts[1]}", "--json").stdout)["hits"][
            0
        ]
        assert (best["number"], best["cosine"]) == (number, pytest.approx(1))
    # As the first release wrote it.
    about = json.loads((tmp_path / "cut/index.json").read_text())
    old = {"format": 1, "model": str(masked), "model_digest": about["model_digest"]}
    arrays = {"vectors": np.load(tmp_path / "cut/1.vectors.npy")}
    arrays["texts"] = np.frombuffer(json.dumps(texts).encode(), np.uint8)
    save_arrays(as_path(tmp_path / "cut/index.npz"), arrays, old)
    hits = json.loads(call_lm("search", index, f"--query={texts[1]}", "--json").stdout)["hits"]
    assert [hit["cosine"] for hit in hits] == pytest.approx([1, 1])


def test_any_layer_can_be_pooled(masked):
    model, texts = load_embedder(masked), ["the cat mews"]
    ids = model.tokenizer.framed(texts[0])[None]
    body, params = model.network.body, {"params": model.params["body"]}
    read = body.apply(params, ids, np.arange(ids.shape[1])[None], method="read")
    for layer, expected in [(0, read.layers[0]), (-1, read.final)]:
        found = vectors_of(masked, texts, f"--layer={layer}")
        np.testing.assert_allclose(found, expected[0].mean(0), atol=1e-5)
    refusal = call_lm("embed", f"--model={masked}", "--similarity=cat,dog", "--layer=2", status=2)
    assert "from 0, its embeddings, to 1" in refusal.stderr


def test_every_passage_of_a_long_pair_is_trained_on():
    tokenizer, pairs = ByteTokenizer(), [("ab", "cdefg"), ("hij", "k")]
    batch = pair_batches(pairs, tokenizer, 8, 5, prompts=Prompts({"query": "?"})).batch(
        0, 0, np.arange(8)
    )
    rows = zip(batch.tokens, batch.positions >= 0, batch.texts.tolist(), strict=True)
    found = {
        (*(tokenizer.decode(t[r]) for t, r in zip(*row, strict=True)), n[0]) for *row, n in rows
    }
    assert found == {
        ("?ab", "cde", 0),
        ("?ab", "fg", 0),
        ("?hi", "k", 2),
        ("?j", "k", 2),
        ("", "", -1),
    }


PROMPTS = {"prompts": {"query": "q ", "passage": "p p ", "any": "a "}, "default_prompt_name": "any"}


def prompted(folder, pooled=True):
    pooling = {"pooling_mode_mean_tokens": True, "include_prompt": pooled}
    sentence_model(folder, pooling)
    write_json(folder / "config_sentence_transformers.json", PROMPTS)
    return folder


def test_prompts_are_read_before_queries_documents_and_other_texts(tmp_path):
    bare = lm.load(sentence_model(tmp_path / "bare", {"pooling_mode_mean_tokens": True}))
    folder, texts = prompted(tmp_path / "model"), ["b c", "d e f"]
    queries, documents, others = (
        bare.embed([p + t for t in texts]) for p in PROMPTS["prompts"].values()
    )
    np.testing.assert_allclose(vectors_of(folder, texts), others, atol=1e-5)
    np.testing.assert_allclose(vectors_of(folder, texts, "--prompt=document"), documents, atol=1e-5)
    model = lm.load(folder)
    lm.inference.Index.build(model, texts).save(tmp_path / "index")
    hits = next(lm.inference.Index.load(tmp_path / "index").search(model, texts[:1]))
    assert [hit.cosine for hit in sorted(hits)] == pytest.approx(documents @ queries[0], abs=1e-5)


def test_a_prompt_can_be_left_out_of_the_pooling(tmp_path):
    model = lm.load(prompted(tmp_path, pooled=False))
    ids, size = model.tokenizer.framed("a b c")[None], len(model.tokenizer.framed("a ")) - 1
    body, positions = {"params": model.params["body"]}, np.arange(ids.size)[None]
    mean = np.asarray(model.network.body.apply(body, ids, positions)[0])[0, size:].mean(0)
    np.testing.assert_allclose(model.embed(["b c"])[0], mean / np.linalg.norm(mean), atol=1e-5)


def test_tuning_and_export_keep_the_prompts(tmp_path):
    (pairs := tmp_path / "pairs.csv").write_text("query,passage\nb b,c c\nd d,e e\n")
    keys = {"init": prompted(tmp_path / "model", False), "data__train": pairs, "data__valid": pairs}
    train("contrast", tmp_path / "run", **keys, train__batch_size=4, train__steps=1)
    lm.export(tmp_path / "run", tmp_path / "from_run")
    lm.export(lm.load(tmp_path / "run"), tmp_path / "from_model")
    for out in (tmp_path / "from_run", tmp_path / "from_model"):
        assert json.loads((out / "config_sentence_transformers.json").read_text()) == PROMPTS
        assert lm.load(out).prompts == (PROMPTS["prompts"], "any", False)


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
