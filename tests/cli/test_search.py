"""`lm search`: documents and their passages, BM25, fusion, reranking, runs, and adding."""

import collections
import itertools
import json
import math
import os
import random
import runpy
import shutil
import subprocess
import sys
import types
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tiny_models import weights, write_model

import lm
from lm.classical.archive import save_arrays
from lm.data.documents import passage_spans
from lm.data.formats.trec import read_qrels
from lm.experiment import load_retriever
from lm.inference import Index, WordVectors
from lm.inference.retrieval import compare_runs
from lm.metrics.ranking import METRICS, score_run
from lm.storage import as_path
from support import ROOT, call_lm, data_file, files_of, hub_model, made_up_prose

GLOVE = "man 1 0 1\nwoman 0 1 1\nking 1 0 -1\nqueen 0 1 -1\napple -1 -1 0.1\n"
DOCUMENTS = [
    {"_id": "k", "title": "Royalty", "text": "The king rules the castle."},
    {"_id": "blank", "title": "", "text": ""},
    {"_id": "q", "title": "", "text": "A queen ruled two castles, and a castle."},
    {"_id": 7, "text": "An apple a day."},
]
BEIR = "--corpus=corpus.jsonl", "--input=queries.jsonl"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write("corpus.jsonl", *DOCUMENTS)
    write(
        "queries.jsonl", *({"_id": f"q{i}", "text": t} for i, t in enumerate(["castle", "zebra"]))
    )
    write("qrels.tsv", "query-id\tcorpus-id\tscore", "q0\tk\t1", "q1\t7\t1")
    Path("glove.txt").write_text(GLOVE)


def write(name, *lines):
    Path(name).parent.mkdir(exist_ok=True)
    spelt = (line if isinstance(line, str) else json.dumps(line) for line in lines)
    Path(name).write_text("".join(f"{line}\n" for line in spelt))


def search(*flags, **options):
    return json.loads(call_lm("search", *flags, "--json", **options).stdout)


def ids(query, *flags):
    return [hit["id"] for hit in search(f"--query={query}", *flags)["hits"]]


def test_plain_lines_may_begin_with_ids():
    write("topics.txt", "7\tan apple", "", "1\troyalty")
    write("qrels.txt", "1 0 k 1", "7 0 7 1")
    figures = load_retriever("bm25", "corpus.jsonl").evaluate("topics.txt", "qrels.txt")
    assert (figures["ndcg@10"], figures.queries) == (1, 2)
    [[hit]] = lm.search("royalty", "bm25", corpus="topics.txt")
    assert (hit.id, hit.text, hit.line) == ("1", "royalty", 3)
    assert lm.search("royalty", "bm25", corpus="topics.txt", id_field="-")[0][0].id == ""


def test_squad_gives_paragraphs_to_search_and_questions_to_ask():
    asked = {"qas": [{"id": "x", "question": "Which river?", "answers": []}]}
    paragraphs = [{"context": text, **asked} for text in ("It is a city.", "It has a river.")]
    write("squad.json", {"version": "2", "data": [{"title": "New York", "paragraphs": paragraphs}]})
    flags = "--model=bm25", "--corpus=squad.json", "--input=squad.json", "--json"
    found = json.loads(call_lm("search", *flags).stdout.splitlines()[0])
    assert (found["id"], found["query"]) == ("x", "Which river?")
    assert [(h["id"], h["text"]) for h in found["hits"]] == [("New_York#2", "It has a river.")]


def test_bm25_is_the_formula():
    texts = [line.replace("the ", "") for line in made_up_prose(30).splitlines()]
    bags, query = [collections.Counter(t.split()[:-1]) for t in texts], "red owl owl zebra"
    mean = np.mean([bag.total() for bag in bags])

    def weight(word, bag):
        having = sum(word in other for other in bags)
        rarity = math.log(1 + (len(bags) - having + 0.5) / (having + 0.5))
        return rarity * bag[word] / (bag[word] + 1.5 * (0.25 + 0.75 * bag.total() / mean))

    scores = {n: sum(weight(w, bag) for w in query.split()) for n, bag in enumerate(bags, 1)}
    [hits] = Index.build(None, texts, language="none").search(None, [query], top=99)
    assert {h.number: h.score for h in hits} == pytest.approx(
        {n: s for n, s in scores.items() if s}
    )
    assert hits == sorted(hits, key=lambda hit: (-hit.score, hit.number))


@pytest.mark.parametrize(
    ("query", "found", "other"),
    [
        ("RUNNING cafe", "She runs to the Café.", "It is a cat."),
        ("dog", "The dogs are running.", "東京は日本の首都です。京都は古い町です。"),
        ("Haus", "Die Häuser sind in der Stadt.", "Der Hund ist nicht da."),
        ("cheval", "Les chevaux sont dans le pré.", "Il est à la mer."),
        ("книга", "Он не был с книгами.", "Она и я в доме."),
        ("北京大学", "我在北京大学读书。", "上海的天气很好。"),
        ("猫", "吾輩は猫である。", "東京へ行きます。"),
        ("ﾗｰﾒﾝ", "ラーメンを食べた。", "寿司を食べた。"),
        ("학교", "나는 학교에 간다", "그는 집에 있다"),
        ("किताब", "ये किताबें नई हैं", "कल बात हुई"),
    ],
)
def test_words_are_matched_in_the_corpus_s_language(query, found, other):
    [hits] = Index.build(None, [other, found]).search(None, [query])
    assert [hit.text for hit in hits] == [found]


@given(st.text(st.sampled_from("ab  .\n猫。"), max_size=120), st.integers(1, 12))
def test_passages_are_short_and_leave_nothing_out(text, most):
    spans = passage_spans(text, most)
    covered = {index for span in spans for index in range(*span)}
    assert all(index in covered for index, character in enumerate(text) if not character.isspace())
    assert all(len(text[start:end].split()) <= most for start, end in spans)


@pytest.mark.parametrize("model", ["bm25", "glove.txt", "bm25+glove.txt"])
def test_a_fact_at_the_end_of_a_long_document_is_found_with_its_line(model):
    write("notes/long.txt", *["The man saw a man."] * 200, *["An apple, an apple, an apple."] * 40)
    write("notes/short.txt", "The man saw the woman.")
    flags = f"--model={model}", "--corpus=notes", "--split=file", "--query=apple"
    best, *others = search(*flags)["hits"]
    assert (best["id"], best["file"]) == ("long.txt", os.path.abspath("notes/long.txt"))
    lines = Path(best["file"]).read_text().splitlines()[best["line"] - 1 :]
    assert best["line"] > 190 and "\n".join(lines).startswith(best["text"])
    assert "long.txt" not in [hit["id"] for hit in others]
    assert [hit["id"] for hit in search(*flags, "--passages")["hits"][:2]] == ["long.txt"] * 2


def test_wrapped_text_is_read_in_paragraphs_and_other_text_in_lines():
    first, second = "The rent for the flat on the second floor is always due on", "the last Friday."
    write("notes/a.txt", "Rent", "", first, second)
    write("notes/b.txt", "Feed the cat.", "", "Call the landlord on Friday.", "Sleep.")
    [hits] = lm.search("friday", "bm25", corpus="notes")
    found = {os.path.relpath(hit.source): hit.text for hit in hits}
    assert found["notes/a.txt:3"] == f"{first}\n{second}" and found["notes/b.txt:3"].endswith(
        "day."
    )
    assert second in [h.text for h in lm.search("friday", "bm25", corpus="notes", split="lines")[0]]


@pytest.mark.parametrize(
    ("name", "lines", "id", "title"),
    [
        ("a.csv", ["ID,Title,Abstract", "x,Owls,They hunt mice.", "y,Cats,They nap."], "x", "Owls"),
        ("a.csv", ["id,title,url", "x,They hunt mice.,http://a", "y,They nap.,http://b"], "x", ""),
        ("a.tsv", ["10\tThey hunt mice.", "11\tThey nap a lot."], "10", ""),
        ("a.jsonl", [{"id": 1.0, "contents": "They hunt mice."}], "1", ""),
        ("a.jsonl", [{"text": "They hunt mice."}], "", ""),
    ],
)
def test_ids_and_titles_are_found(name, lines, id, title):
    write(name, *lines)
    [[hit]] = lm.search("hunting", "bm25", corpus=name)
    assert (hit.text, hit.id, hit.title) == ("They hunt mice.", id, title)


def test_fusion_is_a_weighted_mean_of_scaled_scores():
    call_lm("search", "--model=bm25+glove.txt", "--corpus=corpus.jsonl", "--index=i")

    def scores(**settings):
        return {hit.id: hit.score for hit in lm.search("queen castle", index="i", **settings)[0]}

    sparse, dense = scores(model="bm25"), scores(model=lm.load("glove.txt"))
    low, high = min(dense.values()), max(dense.values())
    for weight in (None, 0.2):
        share = weight or 0.4
        expected = {
            id: share * sparse.get(id, 0) / sparse["q"] + (1 - share) * (x - low) / (high - low)
            for id, x in dense.items()
        }
        assert scores(bm25_weight=weight) == pytest.approx(expected, abs=1e-6)


def test_a_run_is_measured_written_and_compared():
    figures = search("--model=bm25", *BEIR, "--qrels=qrels.tsv", "--output=a.run")
    expected = {"ndcg@10": 0.5 / math.log2(3), "recall@100": 0.5, "mrr@10": 0.25, "queries": 2}
    assert figures == pytest.approx(expected)
    assert [line.split()[:4] for line in Path("a.run").read_text().splitlines()] == [
        ["q0", "Q0", "q", "1"],
        ["q0", "Q0", "k", "2"],
    ]
    assert search("--run=a.run", "--qrels=qrels.tsv") == figures
    retriever = load_retriever("bm25", "corpus.jsonl")
    assert vars(lm.evaluate(retriever, "queries.jsonl", "qrels.tsv")) == figures
    for baseline in ("a.run", "bm25"):
        both = search("--model=glove.txt", *BEIR, "--qrels=qrels.tsv", f"--baseline={baseline}")
        assert both["comparison"]["mrr@10"] == {
            "baseline": 0.25,
            "difference": -0.25,
            "interval": None,
        }
    shown = call_lm("search", "--model=bm25", *BEIR, "--qrels=qrels.tsv", "--baseline=glove.txt")
    assert "+0.2500" in shown.stdout


def test_absent_documents_count_as_missed_and_are_reported():
    write("qrels", "q0 0 k 1", "q0 0 blank 1", "q0 0 gone 1", "q9 0 k 1")
    done = call_lm("search", "--model=bm25", *BEIR, "--qrels=qrels", "--json")
    assert json.loads(done.stdout)["recall@100"] == pytest.approx(1 / 3)
    assert "1 of the 3 judged documents" in done.stderr and "such as 'q9'" in done.stderr


@pytest.mark.parametrize(
    ("name", "lines"),
    [
        ("qrels.txt", ["1 0 a 2", "", "1  0  b  0"]),
        ("qrels.tsv", ["1\ta\t2", "1\tb\t0"]),
        ("qrels.tsv", ["corpus-id\tquery-id\tscore", "a\t1\t2", "b\t1\t0"]),
        ("qrels.csv", ["query_id,doc_id,relevance", "1,a,2", "1,b,0"]),
        (
            "q.jsonl",
            [{"query-id": 1, "corpus-id": d, "score": s} for d, s in [("a", 2.0), ("b", 0)]],
        ),
    ],
)
def test_judgements_in_each_layout(name, lines):
    write(name, *lines)
    assert read_qrels(name) == {"1": {"a": 2, "b": 0}}


@pytest.mark.peer
def test_the_metrics_are_those_of_pytrec_eval():
    peer, rng = pytest.importorskip("pytrec_eval"), random.Random(0)

    def some(most, values):
        return {f"d{d}": rng.choice(values) for d in rng.sample(range(150), rng.randint(1, most))}

    scores = [*range(9), 1 + 1e-9, 0.5]  # With ties, and one that only float32 makes a tie.
    run = {str(query): some(150, [*map(float, scores)]) for query in range(200)}
    qrels = {query: some(25, [-1, 0, 0, 1, 2, 3]) for query in run}
    measures = "ndcg_cut_10", "recall_100", "recip_rank"
    theirs = peer.RelevanceEvaluator(qrels, set(measures)).evaluate(run)
    expected = np.array([[theirs[query][name] for name in measures] for query in qrels])
    expected[:, 2] *= expected[:, 2] >= 0.1
    ours = score_run(run, qrels).per_example
    np.testing.assert_allclose(np.stack([ours[name].values[:, 0] for name in METRICS], 1), expected)


def test_the_interval_is_paired_and_near_student_s():
    from scipy import stats

    rng = np.random.default_rng(0)
    base = rng.random(200) < 0.5
    better = base | (rng.random(200) < 0.2)
    runs = [{str(q): {"d": 1.0} for q in np.flatnonzero(found)} for found in (better, base)]
    found = compare_runs(*runs, {str(q): {"d": 1} for q in range(200)})["mrr@10"]
    expected = stats.ttest_rel(better * 1.0, base * 1.0).confidence_interval()
    assert found["interval"] == pytest.approx(tuple(expected), abs=0.006)


@pytest.mark.parametrize(
    ("lines", "flags", "message"),
    [
        (
            [{"id": "a", "text": "x"}] * 2,
            ["--corpus=bad", "--text_field=text"],
            "line 2: the id 'a'",
        ),
        (["", " "], ["--corpus=bad"], "is empty"),
        (["q0 0 k 1", "q0 0 q high"], ["--qrels=bad"], "bad, line 2"),
        (["q0 0 k 1", "q0 0 k 0"], ["--qrels=bad"], "another relevance"),
        (["q0 0 k 1", "q0 0 x 1", "q0 0 y 1"], ["--qrels=bad"], "2 of the 3 judged documents"),
        (["z 0 k 1"], ["--qrels=bad"], "1 of the 1 judged queries"),
        (["q0 Q0 k 1 x run"], ["--qrels=qrels.tsv", "--baseline=bad"], "bad, line 1"),
        (["text"], ["--output=bad"], "already exists"),
        ([], ["--language=germn"], "Did you mean german"),
        ([], ["--rerank=glove.txt"], "cross-encoder"),
        ([], ["--bm25_weight=0.5"], "bm25+M"),
        ([], ["--add"], "--index"),
    ],
)
def test_mistakes(lines, flags, message):
    write("bad", *lines)
    assert message in call_lm("search", "--model=bm25", *BEIR, *flags, status=2).stderr


@pytest.mark.parametrize("model", ["bm25", "bm25+glove.txt"])
def test_adding_gives_the_index_that_building_would(model, monkeypatch):
    write("all/a.jsonl", *DOCUMENTS[:2])
    call_lm("search", f"--model={model}", "--corpus=all/a.jsonl", "--index=i")
    write("all/b.jsonl", *DOCUMENTS[2:])
    embedded, embed = [], WordVectors.embed
    monkeypatch.setattr(WordVectors, "embed", lambda m, t: embedded.extend(t) or embed(m, t))
    assert search("--index=i", "--corpus=all", "--add")["texts"] == 4
    assert not any("king" in text for text in embedded)
    query, before = "--query=the queen's castle", files_of(Path("i"))
    assert search("--index=i", query) == search(f"--model={model}", "--corpus=all", query)
    call_lm("search", "--index=i", "--corpus=all/b.jsonl", "--add")
    assert "id 'k'" in call_lm("search", "--index=i", "--add", BEIR[0], status=2).stderr
    write("all/b.jsonl", {"_id": "new", "text": "The next batch."})
    assert "another name" in call_lm("search", "--index=i", "--add", status=2).stderr
    assert files_of(Path("i")) == before
    shutil.rmtree("all")
    assert ids("apple", "--index=i")[0] == "7"


def test_a_kill_while_adding_leaves_the_old_index_or_the_new(monkeypatch):
    call_lm("search", "--model=bm25", "--corpus=corpus.jsonl", "--index=i")
    write("more.jsonl", {"_id": "z", "text": "A zebra at the castle."})
    steps = itertools.count()

    def snapshot(act):  # The folder as a kill just before each step would leave it.
        return lambda *args, **options: (
            shutil.copytree("i", f"killed{next(steps)}") and act(*args, **options)
        )

    with monkeypatch.context() as patch:
        for name in ("replace", "unlink"):
            patch.setattr(type(as_path("i")), name, snapshot(getattr(type(as_path("i")), name)))
        call_lm("search", "--index=i", "--corpus=more.jsonl", "--add")
    states = set()
    for killed in Path().glob("killed*"):
        states.add(tuple(sorted(ids("castle", f"--index={killed}"))))
        assert "z" in ids("castle", f"--index={killed}", "--corpus=more.jsonl", "--add")
    assert states == {("k", "q"), ("k", "q", "z")}
    assert len(os.listdir("killed0")) == len(os.listdir("i"))


def test_an_index_of_format_2_is_searched_and_added_to():
    model, texts = lm.load("glove.txt"), [document["text"] for document in DOCUMENTS]
    vectors = model.embed(texts)
    vectors /= np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-9)
    about = dict.fromkeys(["model_commit", "query_prompt", "document_prompt", "encoding"], "")
    about |= {"format": 2, "model": "../glove.txt", "model_digest": model.digest}
    about |= {"too_long": "split", "corpus": "../corpus.jsonl", "text_field": ""}
    arrays = {"vectors": vectors, "texts": np.frombuffer(json.dumps(texts).encode(), np.uint8)}
    save_arrays(as_path("i/index.npz"), arrays, about)
    done = call_lm("search", "--index=i", "--query=king", "--top=1", "--json")
    [hit] = json.loads(done.stdout)["hits"]
    assert (hit["number"], hit["cosine"], hit["line"]) == (1, pytest.approx(1), 1)
    assert "changed" not in done.stderr
    write("more.txt", "a woman")
    found = search("--index=i", "--corpus=more.txt", "--add", "--query=woman")
    assert found["hits"][0]["number"] == 5


def test_bm25_needs_no_jax_and_maps_its_index():
    code = "import sys, lm.cli.search; [[hit]] = lm.search('apple', 'bm25', corpus=sys.argv[1], "
    code += "index='i'); assert hit.id == '7' and 'jax' not in sys.modules"
    subprocess.run([sys.executable, "-c", code, "corpus.jsonl"], check=True)
    assert isinstance(Index.load("i").bm25.data.base, np.memmap)


def test_a_cross_encoder_reorders_the_first_hits_and_keeps_the_rest():
    tensors = weights("bert_classifier")
    one = {k: x[:1] if k.startswith("classifier.") else x for k, x in tensors.items()}
    Path("one").mkdir()
    write_model(Path("one"), "bert_classifier", one, id2label={"0": "LABEL_0"}, label2id=None)
    Path("all").mkdir()
    every = lm.load(write_model(Path("all"), "bert_classifier"))
    write("texts.txt", *(f"b {'c d ' * n}" for n in range(6)))
    [first] = lm.search("b", "bm25", corpus="texts.txt", top=6)
    [hits] = lm.search("b", "bm25", corpus="texts.txt", top=6, rerank="one", rerank_top=4)
    logits = every.model.logits([lm.text.tokenizer.TwoTexts("b", hit.text) for hit in first[:4]])
    order = [*np.argsort(-logits[:, 0]), 4, 5]
    assert [hit.number for hit in hits] == [first[index].number for index in order]
    assert [hit.score for hit in hits[:4]] == pytest.approx(sorted(logits[:, 0])[::-1], abs=1e-5)
    assert hits[3].score > hits[4].score > hits[5].score


@pytest.mark.hub
@pytest.mark.peer
def test_a_published_cross_encoder_scores_as_in_transformers():
    name = hub_model("cross-encoder/ms-marco-MiniLM-L6-v2")
    transformers = pytest.importorskip("transformers")
    [hits] = lm.search("who rules the castle?", "bm25", corpus="corpus.jsonl", rerank=name)
    texts = [f"{hit.title} {hit.text}" for hit in hits]
    tokenizer = transformers.AutoTokenizer.from_pretrained(name[3:])
    batch = tokenizer(["who rules the castle?"] * 2, texts, padding=True, return_tensors="pt")
    peer = transformers.AutoModelForSequenceClassification.from_pretrained(name[3:])
    assert [hit.score for hit in hits] == pytest.approx(
        peer(**batch).logits[:, 0].tolist(), abs=1e-3
    )


@pytest.mark.data
def test_bm25_on_scifact():
    retriever = load_retriever("bm25", data_file("scifact/corpus.jsonl.gz"))
    files = map(data_file, ["scifact/queries.jsonl", "scifact/qrels/test.tsv"])
    scores = retriever.evaluate(*files)
    assert scores["queries"] == 300 and scores["ndcg@10"] > 0.68


def test_the_example_links_a_mention_by_its_context_or_to_nothing():
    write(
        "catalogue.csv",
        "id,name,description",
        "Q90,Paris,The capital of France on the Seine.",
        "Q47899,Paris Hilton,An American heiress who lived in Rome.",
    )
    texts = ["Paris lies on the Seine", "Paris is an heiress", "Rome is old"]
    tagger = types.SimpleNamespace(
        predict=lambda texts: [(t.split(), ["B-X"] + ["O"] * t.count(" "), []) for t in texts],
        name="tagger",
    )
    link_all = runpy.run_path(ROOT / "examples/link_entities.py")["link_all"]
    found = link_all(tagger, load_retriever("bm25", "catalogue.csv"), texts)
    assert [link["id"] for [link] in found] == ["Q90", "Q47899", None]
