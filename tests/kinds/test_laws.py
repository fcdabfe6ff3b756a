"""What holds for every problem, a user's own too: train, resume, load, evaluate, compare, sweep,
report and save."""

import importlib
import json
import signal
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest

import lm
import made_up
from lm.config.specs import plain, spec
from lm.kinds import KINDS
from lm.metrics.scores import figures_of
from lm.storage import read_rows
from support import ROOT, call_lm

ORDINAL = str(ROOT / "examples" / "ordinal.py")
SHORT = {"train.steps": 8, "train.batch_size": 4, "train.log_every": 1, "train.eval_batches": 1}
SMALL = SHORT | {"data.context": 16, "model.width": 8, "model.layers": 1, "optimizer.name": "sgd"}
BAG = SMALL | {"model.layers": 0}
WORDS = {"data.train": "book.txt", "data.split": "lines", "tokenizer.kind": "words"}
PREFERENCES = {"data.train": "preferences.jsonl", "tokenizer.kind": "words"}
LSTM = {"model.mixer.mixer.hidden": 4, "model.character_width": 4}
SAMPLING = {
    "task.group": 2,
    "task.max_tokens": 2,
    "problem.too_long": "cut",
    "optimizer.name": "sgd",
}
REWARD = f"{ROOT / 'examples' / 'rewards.py'}:brevity"


class Case(NamedTuple):
    config: str
    keys: dict
    data: str  # To evaluate on.
    settings: dict = {}  # noqa: RUF012


TRANSLATING = {"beams": 1, "max_tokens": 4}
CASES = {
    "counted": Case("text:ngram", WORDS, "book.txt"),
    "linear": Case("classify:linear", {"data.train": "reviews.csv"}, "test.csv"),
    "LanguageModelling": Case("text", SMALL | WORDS, "book.txt"),
    "TwoWayModelling": Case("elmo", SMALL | WORDS, "book.txt"),
    "Classification": Case("classify:cnn", SMALL | {"data.train": "reviews.csv"}, "test.csv"),
    "MultiLabelling": Case("multilabel:cbow", BAG | {"data.train": "tags.csv"}, "tags.csv"),
    "Regression": Case("regress:cbow", BAG | {"data.train": "stars.csv"}, "stars.csv"),
    "linear_labels": Case("multilabel", {"data.train": "tags.csv"}, "tags.csv"),
    "ridge": Case("regress", {"data.train": "stars.csv"}, "stars.csv"),
    "Tagging": Case("tag", SMALL | LSTM | {"data.train": "train.conllu"}, "test.conllu"),
    "Parsing": Case(
        "parse",
        SMALL | {"model.layers": 0, "model.character_width": 4, "data.train": "train.conllu"},
        "test.conllu",
    ),
    "MaskedLM": Case("masked_lm", SMALL | WORDS | {"data.shapes": 1}, "book.txt"),
    "Contrast": Case(
        "contrast", SMALL | {"data.train": "pairs.csv", "tokenizer.kind": "terms"}, "scored.csv"
    ),
    "WordEmbedding": Case(
        "word2vec", SHORT | WORDS | {"model.width": 4, "data.subsample": 0}, "scored.csv"
    ),
    "Translation": Case(
        "translate",
        SMALL | {"data.train": "pairs.tsv", "problem.shapes": 1, "tokenizer.kind": "words"},
        "pairs.tsv",
        TRANSLATING,
    ),
    "Summarization": Case(
        "summarize",
        SMALL | {"data.train": "pairs.tsv", "problem.shapes": 1, "tokenizer.kind": "words"},
        "pairs.tsv",
        TRANSLATING,
    ),
    "SpanExtraction": Case(
        "answer", SMALL | {"data.train": "qa.jsonl", "model.mixer.mixer.hidden": 4}, "qa.jsonl"
    ),
    "SpanCorruption": Case(
        "span_corruption", SMALL | WORDS | {"problem.sentinels": 4}, "copies.tsv", TRANSLATING
    ),
    "Reinforcement": Case(
        "grpo",
        SHORT | SAMPLING | {"init": "base", "data.train": "reviews.csv", "task.reward": REWARD},
        "book.txt",
    ),
    "PreferenceTuning": Case(
        "dpo", SMALL | PREFERENCES | {"problem.needs_init": False}, "book.txt"
    ),
    "RewardModelling": Case("reward", SMALL | PREFERENCES, "preferences.jsonl"),
    "Ordinal": Case(ORDINAL, SMALL | {"data.train": "stars.csv"}, "stars.csv"),
}


@pytest.fixture(scope="module", params=CASES)
def swept(request, tmp_path_factory):
    """A case, and the two runs of a sweep over its seeds, with their folder as the current one."""
    case, folder = CASES[request.param], tmp_path_factory.mktemp(request.param)
    made_up.write_files(folder, 40)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        if "init" in case.keys:
            lm.train(lm.load_config("text", SMALL | WORDS), case.keys["init"])
        table = lm.sweep(case.config, "sweep", seeds=2, overrides=case.keys)
        runs = table.variants[0].runs
        assert [run.status for run in runs] == ["finished"] * 2, runs[0].error
        assert all(np.isfinite(run.figures[table.metric]) for run in runs)
        yield case, [run.workdir for run in runs]


def test_every_problem_has_a_case():
    problems = (importlib.import_module(f"lm.kinds.{kind}").__all__ for kind in KINDS)
    assert {name for names in problems for name in names} <= set(CASES)


def test_a_stopped_run_ends_as_an_unbroken_one_and_leaves_the_config_alone(swept):
    case, (unbroken, _) = swept
    config = lm.load_config(case.config, case.keys)
    before = plain(config)

    def stop(row):
        if row["step"] == 1:
            signal.raise_signal(signal.SIGTERM)

    assert bool(lm.train(config, "stopped", [stop]).signal) == ("train.steps" in case.keys)
    assert not lm.train(config, "stopped").signal
    ours, theirs = (
        [(row.get("loss"), row.get("valid_loss")) for row in read_rows(f"{run}/metrics.jsonl")]
        for run in ("stopped", unbroken)
    )
    assert ours == theirs and plain(config) == before


def test_evaluate_gives_each_examples_part_in_the_first_metric(swept):
    case, runs = swept
    model = lm.load(runs[0], trust_code=True)
    scores, metric = lm.evaluate(model, case.data, **case.settings), next(iter(model.metrics))
    values = scores.per_example[metric]
    assert values.of_sums(values.values.sum(0)[None]) == pytest.approx(getattr(scores, metric))
    flags = [f"--{name}={value}" for name, value in case.settings.items()]
    command = "eval", f"--model={runs[0]}", f"--data={case.data}", "--trust_code", "--json"
    assert json.loads(call_lm(*command, *flags).stdout)[metric] == getattr(scores, metric)
    assert model.parameters > 0 and len(repr(model)) < 600


def test_compare_ranks_by_that_metric_with_intervals(swept):
    case, runs = swept
    flags = [f"--{name}={value}" for name, value in case.settings.items()]
    command = "compare", *runs, f"--data={case.data}", "--trust_code", *flags
    found = json.loads(call_lm(*command, "--json").stdout)
    model = lm.load(runs[0], trust_code=True)
    metric, better = next(iter(model.metrics.items()))
    best, other = found["models"]
    assert found["measure"] == metric and {best["model"], other["model"]} == set(runs)
    assert best["value"] == {"lower": min, "higher": max}[better](best[metric], other[metric])
    assert best["interval"][0] <= best["value"] <= best["interval"][1]
    assert metric in call_lm(*command).stdout


def test_a_report_shows_the_model(swept, monkeypatch):
    monkeypatch.setattr("lm.problem.panels.project", lambda vectors, _: vectors[:, :2])
    lm.report("sweep", "page.html", trust_code=True)
    page = Path("page.html").read_text()
    assert "not shown" not in page.lower() and "parameters" in page


def test_a_saved_model_scores_alike(swept):
    case, runs = swept
    model = lm.load(runs[0], trust_code=True)
    if case.config in (ORDINAL, "word2vec"):
        with pytest.raises(lm.errors.UserError, match=r"stored by its run|lm\.export"):
            lm.save(model, "saved")
        return
    lm.save(model, "saved")
    both = (lm.evaluate(m, case.data, **case.settings) for m in (model, lm.load("saved")))
    ours, theirs = (figures_of(scores) | {"parameters": 0} for scores in both)  # ELMo's is a half.
    assert ours == theirs


def test_the_ordinal_example_learns_the_order(tmp_path):
    made_up.write_files(tmp_path, 200)
    keys = {"data.train": str(tmp_path / "stars.csv"), "train.steps": 200, "data.context": 16}
    lm.train(lm.load_config(ORDINAL, keys), tmp_path / "run")
    flags = f"--model={tmp_path}/run", f"--input={tmp_path}/new.csv", "--trust_code"
    texts = (tmp_path / "another.txt").read_text().splitlines()
    assert call_lm("predict", *flags).stdout.split() == [str(made_up.stars(t)) for t in texts]


@pytest.mark.parametrize("name", ["LanguageModelling", "Tagging", "Classification", "Translation"])
def test_a_problem_trains_with_the_configs_own_task(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    made_up.write_files(tmp_path, 40)
    config = lm.load_config(CASES[name].config, CASES[name].keys)
    config.task = spec(refusing_task)
    with pytest.raises(NotImplementedError, match="my own task"):
        lm.train(config, "run")


def refusing_task(**arguments):
    raise NotImplementedError("my own task")
