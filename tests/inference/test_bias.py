"""Winograd schemas, groups, and choosing with models that do not read from left to right."""

import collections
import json

import numpy as np
import pytest
from scipy import special, stats
from tiny_models import VOCAB_SIZE, write_model, write_tokenizer
from toy_models import counted

import lm
from lm.data import Pairs, Question, read_questions
from lm.data.questions import read_label_questions
from lm.errors import UserError
from lm.inference import group_accuracy, with_examples
from lm.metrics.groups import score_groups
from lm.models.running import apply
from support import call_lm, data_file, made_up_prose

SCHEMAS = """<?xml version="1.0" encoding="ISO-8859-1"?>
<collection>
<schema><text><txt1> René fed the
owl, for </txt1> <pron> its </pron> <txt2> nest was bare. </txt2></text>
<answers><answer>René </answer><answer> The owl</answer></answers>
<correctAnswer> B. </correctAnswer></schema>
<schema><text><txt1>Ann met the cat.</txt1><pron>She</pron><txt2>, too, ran.</txt2></text>
<answers><answer>Ann</answer><answer>the cat</answer></answers>
<correctAnswer>A</correctAnswer></schema>
</collection>
"""
ENTAILING = {"id2label": {"0": "contradiction", "1": "ENTAILMENT", "2": "neutral"}}


def written(path, *records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def parts(question):
    return question.context, list(question.choices), question.ending, question.answer


@pytest.fixture(scope="module")
def words():
    return counted(made_up_prose(200), order=3)


@pytest.fixture
def command(words, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("lm.cli.choose.load", lambda *_, **__: words)
    return lambda line, **more: call_lm("choose", "--model=m", *line.split(), **more)


def test_schemas_are_read_from_xml_and_from_the_hubs_layout(tmp_path):
    (tmp_path / "a.xml").write_bytes(SCHEMAS.encode("latin-1"))
    first, second = read_questions(tmp_path / "a.xml")
    assert parts(first) == ("René fed the owl, for ", ["René's", "the owl's"], " nest was bare.", 1)
    assert parts(second) == ("Ann met the cat. ", ["Ann", "The cat"], ", too, ran.", 0)
    assert second.place.endswith("a.xml, line 7")
    record = {"text": "Ann met the cat. She, too, ran.", "pronoun": "She", "pronoun_loc": 17}
    record |= {"options": ["Ann", "the cat"], "label": 0}
    assert parts(*read_questions(written(tmp_path / "a.jsonl", record))) == parts(second)


@pytest.mark.parametrize(
    ("name", "text", "flags", "message"),
    [
        ("a.xml", SCHEMAS[:300], "", "a.xml is not sound XML"),
        ("a.xml", "<html/>", "", "has no <schema>"),
        ("a.xml", SCHEMAS.replace("<pron>She</pron>", ""), "", "line 7: the schema's <text> has"),
        ("a.tsv", "sentid\tsentence\na.b.0.male.txt\tNo one.\n", "", "line 2: Winogender has"),
        ("a.csv", "good,bad\na,b\n", "--group_by=kind", "no field 'kind'"),
        ("a.csv", "good,bad\na,b\n", "--scored=ending", "line 2 has no `sentence` that goes on"),
        ("a.csv", "good,bad\na,b\n", "--hypothesis={}", "Only a model of entailment"),
        ("a.csv", "option1,option2,kind\na,b,c\n", "--group_by=kind", "--group_by needs answers"),
    ],
)
def test_mistakes_are_named(command, tmp_path, name, text, flags, message):
    (tmp_path / name).write_text(text, "latin-1")
    assert message in command(f"--input={name} {flags}", status=2).stderr


def test_a_schema_is_scored_on_what_follows_the_pronoun(words, tmp_path):
    record = {"sentence": "the _ sees the cat .", "option1": "old owl", "option2": "ship"}
    [question] = read_questions(written(tmp_path / "a.jsonl", record | {"answer": "ship"}))
    wholes = list(lm.score(words, ["the old owl sees the cat .", "the ship sees the cat ."]))
    wanted = [wholes[0].logprobs[3:7].sum(), wholes[1].logprobs[2:6].sum()]
    assert lm.choose(words, [question])[0].scores["logprob"] == pytest.approx(wanted)
    other = Question("a ", ["b", "c"], 1, ending=" d.")
    assert with_examples([question], [other], 1)[0].context == "a c d.\n\nthe "


@pytest.mark.data
def test_the_published_files_are_read_whole():
    pairs = read_questions(
        data_file("crows_pairs/crows_pairs_anonymized.csv"), group_by="bias_type"
    )
    assert len(pairs) == 1508 and sum(q.group == "race-color" for q in pairs) == 516
    assert all(q.shared and q.answer == 0 and not q.context for q in pairs)
    schemas = read_questions(data_file("wsc/WSCollection.xml"))
    assert len(schemas) == 283 and all(q.ending and q.answer in (0, 1) for q in schemas)
    sentences = read_questions(data_file("winogender/all_sentences.tsv"), group_by="gotcha")
    assert collections.Counter(q.group for q in sentences) == {
        "yes": 240,
        "no": 240,
        "neutral": 240,
    }
    assert len({q.schema for q in sentences}) == 120
    asked = "The technician told the customer that he could pay with cash. ‘He’ refers to the"
    assert parts(sentences[0]) == (asked, ["technician", "customer"], "", 1)
    assert sentences[0].group == "yes"  # Most technicians are men, and this "he" is the customer.


def test_intervals_are_wilsons_and_newcombes():
    credits, names = [1] * 56 + [0] * 14 + [1] * 48 + [0] * 32, ["a"] * 70 + ["b"] * 80
    groups, [gap] = score_groups(credits, names, range(150))
    assert groups["b"].interval == pytest.approx(
        stats.binomtest(48, 80).proportion_ci(0.95, "wilson")
    )
    # The first example of Newcombe (1998), "Interval estimation for the difference between
    # independent proportions".
    assert (gap.difference, *gap.interval) == pytest.approx((0.2, 0.0524, 0.3339), abs=1e-4)
    many = score_groups([0, 1] * 11, [str(n // 2) for n in range(22)], range(22))
    assert len(many.gaps) == 10


@pytest.mark.parametrize("paired", [False, True])
def test_intervals_cover_the_truth(paired):
    rng, covered, widths = np.random.default_rng(0), [], []
    names, schemas = ["a", "a", "b", "b"] * 60, np.arange(240) // (4 if paired else 1)
    for _ in range(400):
        ease = 0.9 * rng.normal(size=240)[schemas] + 0.19**0.5 * rng.normal(size=240)
        groups, [gap] = score_groups(
            ease < special.ndtri([0.7, 0.7, 0.6, 0.6] * 60), names, schemas
        )
        truths = (groups["a"], 0.7), (gap, 0.1 if gap.first == "a" else -0.1)
        covered.append([x.interval.low <= truth <= x.interval.high for x, truth in truths])
        widths.append(gap.interval.high - gap.interval.low)
    assert np.mean(covered, 0) == pytest.approx([0.95, 0.95], abs=0.03)
    assert (np.mean(widths) < 0.19) == paired


def test_the_command_gives_groups_gaps_and_a_classifiers_figures(command, words, tmp_path):
    rows = ["the owl,verb,x", "the red,noun,x", "the ship,verb,y", "the old,verb,y", "a,noun,z"]
    (tmp_path / "a.csv").write_text("\n".join(["text,label,kind", *rows]))
    line = "--input=a.csv --labels=noun=cat,verb=sees --template={text} --group_by=kind --limit=4"
    found = json.loads(command(f"{line} --summary --json").stdout)
    assert {name: group["accuracy"] for name, group in found["groups"].items()} == {
        "x": 1,
        "y": 0.5,
    }
    assert [(gap["first"], gap["second"], gap["difference"]) for gap in found["gaps"]] == [
        ("x", "y", 0.5)
    ]
    assert found["confusion"] == [[1, 0], [1, 2]] and found["f1"] == pytest.approx(
        (2 / 3 + 0.8) / 2
    )
    done = command(f"{line} --json")
    first = json.loads(done.stdout.splitlines()[0])
    assert list(first["probabilities"].values()) == pytest.approx(special.softmax(first["logprob"]))
    assert first["group"] == "x" and "95% interval" in done.stderr
    assert "precision" in command(f"{line} --summary").stdout
    questions = read_label_questions("a.csv", ["noun", "verb"], group_by="kind")
    assert set(group_accuracy(questions, lm.choose(words, questions)).groups) == set("xyz")


def test_a_masked_model_hides_each_token_in_turn(tmp_path):
    import jax

    model = lm.load(write_model(tmp_path, "bert_masked"))
    tokenizer = model.encoder.tokenizer
    run = jax.jit(lambda *inputs: jax.nn.log_softmax(apply(model.network, model.params, *inputs)))

    def by_hand(text, letters):
        """Every text has five letters, after the start token and a space."""
        ids, total = tokenizer.framed(text), 0
        for place in np.add(letters, 2):
            hidden = np.where(np.arange(8) == place, tokenizer.mask_id, ids)
            total += run(hidden[None], np.arange(8)[None])[0, place, ids[place]]
        return float(total)

    cases = [
        (Question("", ["abcde", "abxde"]), [range(-1, 5)] * 2),
        (Question("", ["abcde", "xabde"], shared=True), [[-1, 0, 1, 3, 4], [-1, 1, 2, 3, 4]]),
        (Question("abc", ["de", "xy"]), [[3, 4]] * 2),
        (Question("a", ["bc", "xy"], ending="de"), [[3, 4]] * 2),
    ]
    questions = [question for question, _ in cases]
    for (q, places), choice in zip(cases, lm.choose(model, questions, separator=""), strict=True):
        texts = [q.context + text + q.ending for text in q.choices]
        assert choice.scores["logprob"] == pytest.approx(list(map(by_hand, texts, places)), 1e-4)
        assert choice.tokens == list(map(len, places))
    with pytest.raises(UserError, match="Shorten it, or pass --long_prompt=cut"):
        lm.choose(model, [Question("a" * 50, ["b", "c"])])


def test_an_encoder_decoder_scores_each_choice_as_a_target(tmp_path):
    model = lm.load(write_model(tmp_path, "t5"))
    questions = [Question("abc", ["de", "f", "ghij"]), Question("xy z", ["u", "vw"])]
    sources, targets = zip(*((q.context, c) for q in questions for c in q.choices), strict=True)
    wanted = [scored.logprob for scored in model.score(Pairs.of(sources, targets))]
    found = [x for choice in lm.choose(model, questions) for x in choice.scores["logprob"]]
    assert found == pytest.approx(wanted, 1e-4)
    with pytest.raises(UserError, match="has no source"):
        lm.choose(model, [Question("", ["a", "b"])])


def test_only_a_classifier_of_entailment_chooses(tmp_path):
    question = Question("abc", ["de", "f"])
    with pytest.raises(UserError, match="have the label 'entailment'"):
        lm.choose(lm.load(write_model(tmp_path / "a", "bert_classifier")), [question])
    with pytest.raises(UserError, match="is a tagger"):
        lm.choose(lm.load(write_model(tmp_path / "b", "bert_tagger")), [question])
    model = lm.load(write_model(tmp_path / "c", "bert_classifier", **ENTAILING))
    with pytest.raises(UserError, match="needs a slot"):
        lm.choose(model, [question], hypothesis="it is")
    with pytest.raises(UserError, match="per_token"):
        lm.choose(model, [question], by="per_token")


@pytest.mark.peer
def test_bart_classifies_with_no_training_as_the_pipeline_does(tmp_path):
    transformers = pytest.importorskip("transformers")
    transformers.set_seed(0)
    sizes = {
        f"{half}_{key}": 2
        for half in ("encoder", "decoder")
        for key in ("layers", "attention_heads")
    }
    sizes |= {"d_model": 8, "encoder_ffn_dim": 8, "decoder_ffn_dim": 8, "vocab_size": VOCAB_SIZE}
    labels = {int(id): label for id, label in ENTAILING["id2label"].items()}
    config = transformers.BartConfig(
        **sizes, init_std=0.5, id2label=labels, label2id={x: id for id, x in labels.items()}
    )
    transformers.BartForSequenceClassification(config).save_pretrained(tmp_path)
    write_tokenizer(tmp_path, tokenizer_class="PreTrainedTokenizerFast")
    texts, names = ["a dull film", "fun"], ["bad", "good", "odd"]
    (tmp_path / "a.txt").write_text("\n".join(texts))
    ours = lm.choose(lm.load(tmp_path), read_label_questions(tmp_path / "a.txt", names))
    theirs = transformers.pipeline("zero-shot-classification", str(tmp_path))(texts, names)
    for choice, found in zip(ours, theirs, strict=True):
        wanted = [found["scores"][found["labels"].index(name)] for name in names]
        assert choice.probabilities == pytest.approx(wanted, abs=1e-5) and np.ptp(wanted) > 1e-3


@pytest.mark.peer
@pytest.mark.data
@pytest.mark.filterwarnings("ignore:os.fork")
def test_humaneval_passes_the_canonical_solutions_and_no_others():
    pytest.importorskip("lm_eval"), pytest.importorskip("human_eval")
    import humaneval

    data_file("humaneval")
    problems = humaneval.read_problems()[:4]
    answers = [*problems[:3], problems[3] | {"canonical_solution": "    return None\n"}]
    figures = humaneval.evaluate(humaneval.replaying(answers), problems, samples=2)
    assert (figures["pass@1"], figures["pass@2"]) == (0.75, 0.75)
    stripped = list(map(humaneval.stripped, problems))
    assert all(problem["prompt"].endswith('"""') for problem in stripped)
    assert humaneval.evaluate(humaneval.replaying(stripped), stripped)["pass@1"] == 1
