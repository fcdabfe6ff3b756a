"""Treebanks, the best tree, attachment scores, and a parser through the commands."""

import io
import itertools
import json
import random
import re

import numpy as np
import pytest
import tiny_models

import lm
from lm.data import read_treebank
from lm.errors import UserError
from lm.metrics.attachment import score_trees
from lm.models.biaffine import best_tree
from lm.training import make_optimizer
from support import call_lm, data_file, resolved

TINY = {
    "model.width": 16,
    "model.layers": 1,
    "model.mixer": "Window",
    "model.character_width": 8,
    "model.dropout": 0,
    "model.word_dropout": 0,
    "head.dropout": 0,
    "head.arc_width": 16,
    "head.relation_width": 8,
    "data.context": 16,
    "train.batch_size": 4,
    "train.steps": 150,
    "optimizer.name": "adamw",
    "optimizer.learning_rate": 0.02,
}
KEPT = """\
# newdoc id = a
# sent_id = a-1
# text = the dog'sees cats
1\tthe\tthe\tDET\tDT\t_\t{}\t{}\t_\t_
2-3\tdog'sees\t_\t_\t_\t_\t_\t_\t_\t_
2\tdog\tdog\tNOUN\tNN\tNumber=Sing\t{}\t{}\t_\t_
3\tsees\tsee\tVERB\tVBZ\t_\t{}\t{}\t_\t_
3.1\tsees\tsee\tVERB\tVBZ\t_\t_\t_\t3:conj\t_
4\tcats\tcat\tNOUN\tNNS\t_\t{}\t{}\t_\tGloss=a b

"""


def made_up_trees(count, seed):
    """Words, heads, relations and tags. Either noun may have an article."""
    rng = random.Random(seed)
    for _ in range(count):
        verb, rows = 2 + rng.randrange(2), []
        for relation, size in ("nsubj", verb - 1), ("obj", 1 + rng.randrange(2)):
            rows += [("the", len(rows) + 2, "det:def", "DET")] * (size - 1)
            rows += [(rng.choice(["dog", "cats", "owl"]), verb, relation, "NOUN")]
            rows += [(rng.choice(["sees", "finds"]), 0, "root", "VERB")] * (relation == "nsubj")
        yield [list(column) for column in zip(*rows, strict=True)]


def conllu(trees):
    return "".join(
        "".join(
            f"{n}\t{word}\t_\t{tag}\t_\t_\t{head}\t{relation}\t_\t_\n"
            for n, (word, head, relation, tag) in enumerate(zip(*tree, strict=True), 1)
        )
        + "\n"
        for tree in trees
    )


def is_tree(heads):
    """From 1. After as many steps as there are words, all must have reached the root."""
    reached = range(1, len(heads) + 1)
    for _ in heads:
        reached = [word and heads[word - 1] for word in reached]
    return list(heads).count(0) == 1 and not any(reached)


def from_one(heads):
    return [0 if head == word else int(head) + 1 for word, head in enumerate(heads)]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("parser")
    (folder / "train.conllu").write_text(conllu(made_up_trees(200, 0)))
    config = lm.load_config("parse", TINY | {"data.train": str(folder / "train.conllu")})
    lm.train(config, folder / "run")
    return folder / "run"


@pytest.fixture(scope="module")
def parser(run):
    return lm.load(run)


@pytest.fixture
def command(parser, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("lm.cli.use.load", lambda *_, **__: parser)  # It is compiled once.
    return lambda line, **more: call_lm(*line.split(), "--model=run", **more)


@pytest.mark.parametrize("size", range(1, 7))
def test_the_best_tree_is_that_of_brute_force(size):
    every = itertools.product(range(size), repeat=size)
    trees = np.array([heads for heads in every if is_tree(from_one(heads))])
    assert len(trees) == size ** (size - 1)  # Cayley's formula.
    rng, words = np.random.default_rng(size), np.arange(size)
    for trial in range(150):
        scores = rng.normal(size=(size, size)).astype(np.float32)
        scores = scores.round() if trial % 2 else scores  # With ties.
        scores[words, words] += 3 * (trial % 3 - 1)  # All want to be the root, or none does.
        heads = best_tree(scores)
        assert is_tree(from_one(heads))
        assert scores[words, heads].sum() == pytest.approx(scores[words, trees].sum(1).max(), 1e-5)


@pytest.mark.parametrize("value", [0, np.nan, np.inf, -np.inf])
def test_any_scores_give_a_tree(value):
    scores = np.random.default_rng(0).normal(size=(200, 200))
    assert is_tree(from_one(best_tree(np.where(scores > -1, value, scores))))


def test_it_learns_the_grammar(command, tmp_path):
    trees = list(made_up_trees(30, 1))
    (tmp_path / "test.conllu").write_text(conllu(trees))
    scores = json.loads(command("eval --data=test.conllu --json").stdout)
    assert (scores["uas"], scores["las"], scores["examples"]) == (1, 1, 30)
    assert re.search(r"^nsubj +1.0000", command("eval --data=test.conllu").stdout, re.MULTILINE)
    # What it writes as JSON is a treebank too.
    (tmp_path / "own.jsonl").write_text(command("predict --input=test.conllu --json").stdout)
    assert read_treebank("own.jsonl").digest == read_treebank("test.conllu").digest


def test_only_the_heads_and_relations_of_a_file_change(command):
    right = KEPT.format(2, "det:def", 3, "nsubj", 0, "root", 3, "obj")
    for given in KEPT.format(*"_" * 8), KEPT.format(*[9, "dep"] * 4).rstrip():
        assert command("predict --input=-", input=given).stdout == right


def test_text_and_bare_columns_become_conllu(command):
    tree = conllu([[["owl", "sees", "cats"], [2, 0, 2], ["nsubj", "root", "obj"], "NVN"]])
    tree = tree.replace("N", "NOUN").replace("V", "VERB")
    wanted = "".join(f"# sent_id = {n}\n# text = owl sees cats\n{tree}" for n in (1, 3))
    assert command("predict --input=-", input="owl sees cats\n\nowl sees cats\n").stdout == wanted
    columns = "owl\tNOUN\nsees\tVERB\ncats\tNOUN\n"
    assert wanted.startswith(command("predict --input=-", input=columns).stdout)


def test_a_sentence_of_any_words_and_length_gets_a_tree_with_one_root(parser):
    rng = random.Random(0)
    sentences = [rng.choices(["sees", "the", "狗", "\u200b"], k=n) for n in (1, 2, 9, 15, 120)]
    for words, tree in zip(sentences, parser.predict(sentences), strict=True):
        assert tree.words == words and is_tree(tree.heads)
        assert [name == "root" for name in tree.relations] == [h == 0 for h in tree.heads]
    assert list(parser.predict([""])) == [([], [], [], [])]
    with pytest.raises(UserError, match="2,001 words, and a parser takes at most 2,000"):
        list(parser.predict(["a " * 2001]))


@pytest.mark.parametrize(
    ("heads", "message"),
    [
        ((2, 3, 0, 5), "line 9: word 4, 'cats', has the head '5', which is out of range"),
        ((2, -1, 0, 3), "line 6: word 2, 'dog', has the head '-1', which is out of range"),
        ((2, "x", 0, 3), "line 6: word 2, 'dog', has the head 'x'"),
        ((2, 1, 0, 3), "line 4: word 1, 'the', is in a cycle"),
        ((2, 3, 0, 4), "line 9: word 4, 'cats', is in a cycle"),
        ((2, 3, 4, 3), "line 7: word 3, 'sees', is in a cycle"),
        ((2, 0, 0, 3), "line 7: word 3, 'sees', is a second root"),
        ((2, 3, "_", 3), "line 7: word 3, 'sees', has no head"),
    ],
)
def test_what_is_no_tree_is_refused_with_its_line(command, tmp_path, heads, message):
    (tmp_path / "a.conllu").write_text(KEPT.format(*(x for head in heads for x in (head, "dep"))))
    for done in (
        command("eval --data=a.conllu", status=2),
        call_lm("train", "--config=parse", "--config.data.train=a.conllu", "--workdir=a", status=2),
    ):
        assert f"a.conllu, {message}" in done.stderr


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.conll", "a\tX\nb\tY\n", "2 columns hold no tree"),
        ("a.jsonl", '{"words": ["a", "b"], "heads": [0], "relations": []}', "2 words, 1 heads"),
    ],
)
def test_a_file_with_no_trees_is_refused(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(UserError, match=message):
        read_treebank(tmp_path / name)


def test_scores_by_hand():
    true = [([2, 0, 2], ["nmod:poss", "root", "punct"]), ([0], ["root"])]
    scores = score_trees(true, [([2, 0, 1], ["nmod", "root", "punct"]), ([0], ["dep"])])
    assert (scores.uas, scores.las, scores.clas, scores.exact_match) == (3 / 4, 2 / 4, 2 / 3, 0)


@pytest.mark.peer
@pytest.mark.data
def test_the_official_tools_accept_the_output_and_score_it_alike(command, parser, tmp_path):
    udtools = pytest.importorskip("udtools")
    from udtools import udeval

    lines = lm.data.read_inputs(data_file("ud_english_ewt/en_ewt-ud-dev.conllu.gz"))
    text = "\n".join(itertools.islice(lines, 3000))
    (tmp_path / "gold.conllu").write_text(text[: text.rindex("\n\n") + 2])
    (tmp_path / "ours.conllu").write_text(command("predict --input=gold.conllu").stdout)
    theirs = udeval.evaluate(*map(udeval.load_conllu_file, ["gold.conllu", "ours.conllu"]))
    ours = parser.evaluate("gold.conllu")
    wanted = [theirs[name].f1 for name in ("UAS", "LAS", "CLAS")]
    assert [ours.uas, ours.las, ours.clas] == pytest.approx(wanted) and ours.las > 0
    plain = command("predict --input=-", input="The dog doesn't see cats.\nOwls!\n").stdout
    (tmp_path / "plain.conllu").write_text(plain.replace("det:def", "det"))
    for name, level in ("ours.conllu", 1), ("plain.conllu", 2):
        said = io.StringIO()
        state = udtools.Validator(lang="en", level=level, output=said).validate_files([name])
        assert state.passed(), said.getvalue()


def test_training_rows_hold_each_arc_that_fits_in_one(tmp_path):
    words = [f"w{n}" for n in range(40)]
    long = [words, [*range(2, 41), 0], ["dep"] * 39 + ["root"], ["X"] * 40]
    (tmp_path / "a.conllu").write_text(conllu(trees := [long, *made_up_trees(9, 0)]))
    files = dict.fromkeys(("data.train", "data.valid"), str(tmp_path / "a.conllu"))
    batches = resolved(lm.load_config("parse", TINY | files), tmp_path / "run").plan.batches
    starts, arcs = np.cumsum([0, *(len(tree[0]) for tree in trees)]), {}
    for index in range(len(batches)):
        batch = batches.batch(index, 0, np.arange(4))
        for row, place in np.argwhere(batch.heads >= 0):
            arcs[batch.words[row, place]] = batch.words[row, batch.heads[row, place]]
    wanted = {
        start + n: start + (head - 1 if head else n)
        for start, tree in zip(starts, trees, strict=False)
        for n, head in enumerate(tree[1])
    }
    assert arcs.items() <= wanted.items() and all(word < 40 for word in wanted.keys() - arcs)
    assert len(wanted) - len(arcs) <= 4  # One at each cut between windows.


def test_it_starts_from_an_encoders_lower_layers_or_from_a_parser(run, tmp_path):
    train, encoder = str(run.parent / "train.conllu"), tiny_models.write_model(tmp_path, "bert")
    keys = {"init": str(encoder), "data.train": train, "problem.layers": 1}
    config, plan = resolved(lm.load_config("parse:minilm", keys), tmp_path / "run")
    layers = [name for name in plan.params["body"]["stack"] if name.startswith("layer")]
    assert (config.model.layers, layers, config.optimizer.name) == (1, ["layer_0"], "adamw")

    (tmp_path / "b.conllu").write_text(conllu(made_up_trees(20, 2)).replace("obj", "obl"))
    for file, is_kept in (train, True), (str(tmp_path / "b.conllu"), False):
        config = lm.load_config("parse", {"init": str(run), "data.train": file})
        head = resolved(config, tmp_path / "run").plan.params["head"]
        assert "biaffine" in head and ("relations" in head) == is_kept


def test_a_head_can_learn_faster_than_its_body():
    rule = make_optimizer(1, "sgd", b1=0, clip=0, head_rate=8).rule
    ones = {"body": {"head": np.ones(1)}, "head": {"kernel": np.ones(1)}}
    changes, _ = rule.update(ones, rule.init(ones), ones)
    assert (changes["body"]["head"], changes["head"]["kernel"]) == (-1, -8)


def test_the_report_draws_trees(run, tmp_path):
    lm.report(run, tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    drawn = re.findall(r'aria-label="A dependency tree".*?</svg>', page, re.DOTALL)
    assert drawn and "not shown" not in page.lower()
    assert all(2 * svg.count("<path") == svg.count("<text") and ">root<" in svg for svg in drawn)
