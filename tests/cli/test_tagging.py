import json
import random

import numpy as np
import pytest

import lm
from lm.data import read_tagged
from lm.metrics import score_entities
from lm.problem.protocol import Start
from lm.saved.loading import open_stored
from support import call_lm, hub_model, planned_from

TINY = {
    "model.width": 16,
    "model.layers": 1,
    "model.mixer": "Window",
    "model.character_width": 16,
    "model.dropout": 0,
    "model.word_dropout": 0,
    "head.dropout": 0,
    "data.context": 16,
    "train.batch_size": 4,
    "train.steps": 120,
    "optimizer.learning_rate": 0.02,
}


def made_up_entities(count, seed):
    """Every name is new, so only its spelling says what it is."""
    rng = random.Random(seed)

    def name(ending):
        return "".join(rng.choices("bdkmpz", k=6)).title() + ending

    def sentence():
        person = [(name("son"), "B-PER"), (name("son"), "I-PER")][: rng.randint(1, 2)]
        parts = rng.sample([person, [(name("ville"), "B-LOC")]], 2)
        return [*parts[0], *[(rng.choice(["saw", "and"]), "O")] * rng.randint(1, 3), *parts[1]]

    return [sentence() for _ in range(count)]


def write(path, sentences):
    path.write_text("\n".join("".join(f"{w}\t{t}\n" for w, t in rows) for rows in sentences))
    return path


def flags(**settings):
    return [f"--config.{key}={value}" for key, value in (TINY | settings).items()]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tagger")
    train = write(folder / "train.conll", made_up_entities(300, seed=0))
    vectors = folder / "vectors.txt"
    vectors.write_text("".join(f"{w}{' 0.1 -0.1' * 8}\n" for w in ("saw", "elsewhere")))
    settings = flags(**{"data.train": train, "vectors": vectors})
    call_lm("train", "--config=tag", f"--workdir={folder / 'run'}", *settings)
    return folder / "run"


@pytest.fixture(scope="module")
def model(run):
    return lm.load(run)


def test_it_tags_unseen_words_by_their_spelling(run, model, tmp_path):
    sentences = made_up_entities(40, seed=1)
    sentences[0].append(("Mars", "B-PLANET"))
    data = write(tmp_path / "test.txt", sentences)
    done = call_lm("eval", f"--model={run}", f"--data={data}", "--json")
    scores, gold = json.loads(done.stdout), read_tagged(data)
    answers = list(model.predict(gold.words))
    assert scores["f1"] == score_entities(gold.tags, [a.tags for a in answers]).overall.f1 > 0.95
    assert 0.95 < scores["accuracy"] < 1 and scores["ece"] < 0.05
    assert (scores["examples"], scores["unseen"]) == (40, {"B-PLANET": 1})
    assert "'B-PLANET' (1)" in done.stderr and scores["parameters"] == model.parameters > 0


def test_each_file_of_a_folder_is_named(run, tmp_path):
    for name in ("a.txt", "b.txt"):
        (tmp_path / name).write_text("we saw them\n")
    command = "predict", f"--model={run}", f"--input={tmp_path}"
    names = [str(tmp_path / name) for name in ("a.txt", "b.txt")]
    assert [line.split("\t")[0] for line in call_lm(*command).stdout.splitlines()] == names
    assert [json.loads(x)["file"] for x in call_lm(*command, "--json").stdout.splitlines()] == names


def test_each_conll_file_of_a_folder_is_named_in_a_comment(run, tmp_path):
    (folder := tmp_path / "in").mkdir()
    names = [str(write(folder / f"{n}.conll", made_up_entities(2, seed=n))) for n in (1, 2)]
    command = "predict", f"--model={run}", f"--input={folder}"
    (tmp_path / "out.conll").write_text(output := call_lm(*command).stdout)
    assert [line[9:] for line in output.splitlines() if line.startswith("# file = ")] == names
    assert read_tagged(tmp_path / "out.conll").words == read_tagged(folder).words
    answers = map(json.loads, call_lm(*command, "--json").stdout.splitlines())
    assert [answer["file"] for answer in answers] == sorted(names * 2)


def test_the_words_of_the_vectors_keep_them(model):
    (id,) = model.tokenizer.encode("elsewhere")
    row = np.asarray(model.params["body"]["embedding"][id])
    np.testing.assert_allclose(row / row[0], [1, -1] * 8, rtol=1e-4)


def test_a_file_in_another_scheme_scores_the_same(model, tmp_path):
    gold = read_tagged(write(tmp_path / "test.txt", made_up_entities(40, seed=1)))
    for scheme in ("IOB1", "BIOES", "BMES"):
        assert gold.in_scheme(scheme).tags != gold.tags
        assert model.evaluate(gold.in_scheme(scheme)) == model.evaluate(gold)


def test_a_zero_for_an_o_changes_no_score(model, tmp_path):
    file = write(tmp_path / "test.txt", made_up_entities(10, seed=1))
    scores = model.evaluate(file)
    file.write_text(file.read_text().replace("\tO\n", "\t0\n", 1))
    assert model.evaluate(file) == scores and scores.oov > 0


def test_a_sentence_far_beyond_the_context_is_tagged_to_its_end(model):
    words, tags = zip(
        *(r for s in made_up_entities(12, 2) for r in [*s, ("and", "O")]), strict=True
    )
    empty, answer = model.predict([[], words])
    assert len(words) > 4 * TINY["data.context"] and empty.tags == []
    assert answer.tags == list(tags)


def test_predict_writes_conll_back_and_keeps_a_row_for_each_line_of_text(run, tmp_path):
    conll = "# id = \u202b1\nBdkmpzville\t_\nsaw\t_\nZpmkdbson\t_\n\n"
    (tmp_path / "in.txt").write_text(conll)
    done = call_lm("predict", f"--model={run}", f"--input={tmp_path / 'in.txt'}")
    assert done.stdout == conll.replace("_", "{}").format("B-LOC", "O", "B-PER")
    text = "Bdkmpzville saw Zpmkdbson\n\nand, and\n"
    done = call_lm("predict", f"--model={run}", "--input=-", "--json", input=text)
    first, blank, last = map(json.loads, done.stdout.splitlines())
    assert (first["tags"], blank["tags"]) == (["B-LOC", "O", "B-PER"], [])
    assert last["words"] == ["and", ",", "and"] and len(last["probabilities"]) == 3


@pytest.mark.parametrize(
    "content", ['{"id": 1, "text": "Bdkmpzville saw"}\n', "id,text\n1,Bdkmpzville saw\n"]
)
def test_predict_reads_records_from_a_pipe(run, content):
    done = call_lm("predict", f"--model={run}", "--input=-", input=content)
    assert done.stdout == "Bdkmpzville/B-LOC saw/O\n"


def test_conll_is_tagged_alike_in_parts(run, tmp_path, monkeypatch):
    data = write(tmp_path / "in.conll", made_up_entities(3, seed=1))
    whole = call_lm("predict", f"--model={run}", f"--input={data}").stdout
    monkeypatch.setattr("lm.ui.sentences.WORDS_AT_ONCE", 1)
    assert call_lm("predict", f"--model={run}", f"--input={data}").stdout == whole


@pytest.mark.parametrize(("tag", "keeps"), [("B-LOC", True), ("B-CITY", False)])
def test_init_keeps_a_head_whose_labels_cover_the_data(run, tmp_path, tag, keeps):
    data = write(tmp_path / "more.conll", [[(word, tag), ("saw", "O")] for word in "AB"])
    config = lm.load_config("tag:softmax", {"init": str(run), "data.train": str(data)})
    origin = open_stored(run)
    start = Start(origin.tokenizer, origin.facts, origin)
    plan = planned_from(config, start)
    assert plan.facts["labels"] == (origin.facts["labels"] if keeps else ["B-CITY", "O"])
    assert list(plan.params["head"]) == ["output"]
    assert ("kernel" in plan.params["head"]["output"]) == keeps


@pytest.mark.hub
@pytest.mark.peer
def test_an_imported_tagger_agrees_with_transformers():
    name = hub_model("dslim/bert-base-NER")
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    sentences = [["Wolfgang", "Szczepanski", "left", "New", "York", "."], ["UNESCO", "agreed"]]
    repository = name.removeprefix("hf:")
    tokenizer = transformers.AutoTokenizer.from_pretrained(repository)
    peer = transformers.AutoModelForTokenClassification.from_pretrained(repository)
    expected = []
    for words in sentences:
        encoded = tokenizer(words, is_split_into_words=True, return_tensors="pt")
        with torch.no_grad():
            logits = peer(**encoded).logits[0].numpy()
        expected += [logits[encoded.word_to_tokens(n).start] for n in range(len(words))]
    model = lm.load(name)
    np.testing.assert_allclose(model.emissions(sentences), expected, atol=1e-3)
    assert model.scheme == "BIO"
    assert next(model.predict(sentences)).tags == ["B-PER", "I-PER", "O", "B-LOC", "I-LOC", "O"]
    texts = ["We stayed in 'London' last week.", "The ferry—Oslo to Kiel—was late."]
    pairs = [pair for a in model.predict(texts) for pair in zip(a.words, a.tags, strict=True)]
    assert [word for word, tag in pairs if tag == "B-LOC"] == ["London", "Oslo", "Kiel"]
