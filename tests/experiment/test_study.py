"""Cross-validation, learning curves, search, and a sweep's runs on a test file."""

import collections
import json
import random

import numpy as np
import pytest
from scipy import stats

import lm
import made_up
from lm.errors import UserError
from lm.experiment.run import read_data
from lm.experiment.sweeps import read_sweep
from lm.experiment.sweeps.directory import Design
from lm.experiment.sweeps.plan import list_variants
from lm.experiment.sweeps.table import judge, mean_interval
from lm.training import read_rows
from support import call_lm, made_up_prose, train_flags

COUNTED = ["--config=text:ngram", "--config.data.train=text.txt", "--config.tokenizer.kind=chars"]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """In `rows.csv` one class is rare, and the first 20 rows have a copy."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "text.txt").write_text(made_up_prose(200))
    (tmp_path / "test.txt").write_text(made_up_prose(50, seed=1))
    rng, labels = random.Random(0), ["rare" if n % 10 == 0 else "ab"[n % 2] for n in range(200)]
    rows = [f"row{n} {rng.choice([x, x, 'b'])}ish,{x}\n" for n, x in enumerate(labels)]
    copies = [row.replace("row", "ROW") for row in rows[:20]]
    (tmp_path / "rows.csv").write_text("".join(["text,label\n", *rows, *copies]))
    return tmp_path


def data_of(config, file, seed=0, **keys):
    keys = {f"data.{key}": value for key, value in keys.items()}
    return read_data(lm.load_config(config, {"data.train": file, "seed": seed, **keys}))[1]


def test_folds_are_stratified_keep_copies_together_and_hold_each_row_once():
    runs = [data_of("classify:linear", "rows.csv", seed, folds=5) for seed in range(3, 8)]
    assert len({text for data in runs for text in data.fold.texts}) == 220
    for data in runs:
        held = dict(zip(map(str.lower, data.fold.texts), data.fold.labels, strict=True))
        assert not held.keys() & {text.lower() for text in data.whole.texts}
        assert len(data.train) + len(data.valid) + len(data.fold) == 220
        assert collections.Counter(held.values()) == {"a": 16, "b": 20, "rare": 4}


def test_the_only_row_of_a_class_is_tested_too(folder):
    with open(folder / "rows.csv", "a") as file:
        file.write("an odd row,lone\n")
    runs = [data_of("classify:linear", "rows.csv", seed, folds=3) for seed in range(3)]
    assert sum(len(data.fold) for data in runs) == 221


def test_a_limit_is_stratified_nested_and_leaves_validation_alone():
    whole = data_of("classify:linear", "rows.csv")
    few, more = (data_of("classify:linear", "rows.csv", limit=n) for n in (3, 50))
    assert sorted(few.train.labels) == ["a", "b", "rare"]
    assert collections.Counter(more.train.labels) == {"a": 20, "b": 25, "rare": 5}
    assert set(few.train.texts) < set(more.train.texts) < set(whole.train.texts)
    assert few.valid == whole.valid and few.whole is None  # Or a refit would pass the limit.
    assert data_of("classify:linear", "rows.csv", seed=1, limit=50).train != more.train


@pytest.mark.parametrize(
    ("config", "file"),
    [("tag", "train.conllu"), ("translate", "pairs.tsv"), ("contrast", "pairs.csv")],
)
def test_other_kinds_have_folds_and_a_limit(folder, config, file):
    made_up.write_files(folder, 90)
    whole = data_of(config, file)
    runs = [data_of(config, file, seed, folds=3) for seed in range(3)]
    assert sum(len(data.fold) for data in runs) == len(whole.train) + len(whole.valid)
    assert not any(data.fold.overlap(data.whole) for data in runs)
    assert len(data_of(config, file, limit=7).train) == 7


@pytest.mark.parametrize("split", ["file", "lines"])
def test_text_has_folds_and_a_limit_in_lines(folder, split):
    lines = [f"line {n}" for n in range(100)]
    (folder / "text.txt").write_text("\n".join(lines))

    def words(corpus):
        return " ".join(chunk.text for chunk in corpus.chunks()).replace("line", "").split()

    runs = [data_of("text", "text.txt", seed, folds=4, split=split) for seed in range(4)]
    assert {word for data in runs for word in words(data.fold)} >= set(map(str, range(1, 24)))
    for data in runs:  # In running text, a cut may fall within a number.
        assert len(set(words(data.fold)) & set(words(data.whole))) <= 2 * (split == "file")
        assert 23 <= len(words(data.fold)) <= 27 and 72 <= len(words(data.whole)) <= 77
    assert len(words(data_of("text", "text.txt", limit=12, split=split).train)) == 12


def test_cross_validation_scores_rows_that_no_part_of_the_run_has_seen():
    keys = {"data.train": "rows.csv"}
    table = lm.sweep("classify:linear", "sweep", {"data.limit": [0, 12]}, folds=3, overrides=keys)
    for variant in table.variants:
        folds = [data_of("classify:linear", "rows.csv", seed, folds=3).fold for seed in range(3)]
        scores = [
            lm.evaluate(lm.load(run.workdir), fold).accuracy
            for run, fold in zip(variant.runs, folds, strict=True)
        ]
        error = np.std(scores, ddof=1) * np.sqrt(1 / 3 + 1 / 2)
        assert variant.interval == pytest.approx(stats.t.interval(0.95, 2, np.mean(scores), error))
    refitted = lm.sweep("classify", "refitted", {"data.limit": [0]}, folds=3, overrides=keys)
    sizes = [run.figures["examples"] for run in refitted.variants[0].runs]
    assert sizes == [220 - len(fold) for fold in folds]
    flags = "--config=classify:linear", "--config.data.train=rows.csv", "--vary=data.limit=0,12"
    done = call_lm("sweep", *flags, "--workdir=sweep", "--folds=3", "--plot=curve.svg")
    assert "in 3-fold cross-validation" in done.stdout and "seed 0" not in done.stderr
    other = call_lm("sweep", *flags, "--workdir=sweep", "--folds=4", status=2)
    assert "data.folds: 3 there" in other.stderr


def coverage(studies, folds=5, rows=200):
    """Nearest-mean classifiers, on two halves of the features that are equally good.

    Gives how often the interval holds the accuracy that is expected of one, how often the two get
    a verdict, and both again for intervals that take the folds to be independent.
    """
    rng, signs = np.random.default_rng(0), np.repeat([-1, 1], rows // 2)
    x = rng.normal(size=(studies, 2, rows, 10)) + 0.15 * signs[:, None]
    scores, truths = [], []
    for held in np.arange(rows) % folds == np.arange(folds)[:, None]:
        weights = signs[~held] @ x[:, :, ~held]
        scores.append(
            (np.einsum("smrd,smd->smr", x[:, :, held], weights) * signs[held] > 0).mean(2)
        )
        truths.append(stats.norm.cdf(0.15 * weights.sum(2) / np.linalg.norm(weights, axis=2)))
    studies, truth = np.stack(scores, 2).tolist(), np.mean(truths)
    return [
        (
            np.mean(
                [low <= truth <= high for low, high in (mean_interval(a, k) for a, _ in studies)]
            ),
            np.mean([judge(a, b, folds=k).verdict != "cannot tell" for a, b in studies]),
        )
        for k in (folds, 0)
    ]


def test_intervals_allow_for_folds_that_share_training_data():
    (covered, false), (plain_covered, plain_false) = coverage(1000)
    assert plain_covered < 0.95 <= covered and false <= 0.05 < plain_false


def test_a_range_with_a_step_is_a_list():
    def values(*given):
        return [v.settings["a"] for v in list_variants({}, {"a": given}, {}, 0)]

    assert values("128", "64..200:32") == ["128", "64", "96", "160", "192"]
    assert values("0..0.3:0.1") == ["0.0", "0.1", "0.2", "0.3"]
    for wrong in ("1..5:0", "5..1:1", "0..1:1e-9"):
        with pytest.raises(UserError, match="LOW..HIGH:STEP"):  # noqa: RUF043
            values(wrong)


def test_an_invalid_draw_is_drawn_again_and_a_mistyped_name_is_not():
    command = "sweep", *COUNTED, "--workdir=sweep", "--seeds=1", "--vary=model.order=2,-9..5"
    done = call_lm(*command, "--samples=2", "--json")
    orders = [int(v["settings"]["model.order"]) for v in json.loads(done.stdout)["variants"]]
    assert "Drawing again" in done.stderr and len(orders) == 3 and min(orders) > 0
    more = json.loads(call_lm(*command, "--samples=3", "--json").stdout)["variants"]
    assert [int(v["settings"]["model.order"]) for v in more[:3]] == orders
    typo = "--vary=tokenizer.kind=chars,bpee", "--samples=5", "--workdir=other"
    assert "Did you mean bpe?" in call_lm(*command, *typo, status=2).stderr


def test_the_terminal_sorts_and_a_test_file_chooses_nothing():
    command = "sweep", *COUNTED, "--workdir=sweep", "--seeds=2", "--vary=model.order=2,1,4"
    lines, table = call_lm(*command).stdout.splitlines(), read_sweep("sweep")
    assert [line.split()[0] for line in lines[2:5]] == [f"model.order={n}" for n in (4, 2, 1)]
    assert lines[5] == f"Best: model.order=4, in {table.variants[2].runs[0].workdir}"

    tested = json.loads(call_lm("eval", "--model=sweep", "--data=test.txt", "--json").stdout)
    assert [v["verdict"] for v in tested["variants"]] == ["baseline", "worse", "better"]
    for ours, theirs in zip(tested["variants"], table.variants, strict=True):
        alone = lm.evaluate(lm.load(theirs.runs[1].workdir), "test.txt").bits_per_byte
        assert ours["runs"][1]["figures"]["bits_per_byte"] == alone != theirs.mean
    with open("odd.txt", "w") as file:
        file.write("eht " * 50)
    odd = lm.evaluate("sweep", "odd.txt")
    assert odd.ranked[0] != 2 and odd.best == "model.order=4" and read_sweep("sweep") == table
    refused = call_lm("eval", "--model=sweep", "--data=test.txt", "--calibration", status=2)
    assert "for one model" in refused.stderr


def test_halving_stops_the_bad_runs_and_leaves_the_winner_as_it_would_have_been():
    keys = {"model__layers": 0, "train__steps": 40}
    rates = "--vary=optimizer.learning_rate=1e-5,1e-4,3e-2,1e-3,3e-3"
    command = "sweep", *train_flags("sweep", "text.txt", **keys), "--seeds=1", rates
    done, table = call_lm(*command, "--halving=2"), read_sweep("sweep")
    rows = [read_rows(f"{variant.runs[0].workdir}/metrics.jsonl") for variant in table.variants]
    assert [own[-1]["step"] for own in rows] == [40, 10, 40, 10, 20]
    assert [v.verdict == "stopped" for v in table.variants] == [False, True, False, True, True]
    assert table.finished and table.ranked == [2, 0, 4, 3, 1] and " at 25% " in done.stdout
    call_lm("train", *train_flags("whole", "text.txt", optimizer__learning_rate=3e-2, **keys))
    assert [row["loss"] for row in read_rows("whole/metrics.jsonl")] == [r["loss"] for r in rows[2]]
    assert "Training in" not in call_lm(*command, "--halving=2").stderr
    assert "--halving: 2 there" in call_lm(*command, "--halving=3", status=2).stderr
    call_lm("report", "sweep", "--models=0")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--folds=1", "2 or more folds"),
        ("--folds=500 --config.data.split=lines", "too few documents"),
        ("--config.data.limit=-1", "data.limit must be"),
        ("--halving=2", "counted or fitted"),
        ("--halving=1", "2 or more"),
    ],
)
def test_a_mistake_is_refused(flags, message):
    assert message in call_lm("sweep", *COUNTED, "--workdir=s", *flags.split(), status=2).stderr


@pytest.mark.parametrize(("rivals", "rounds"), [(1, []), (2, [1 / 3]), (9, [1 / 9, 1 / 3])])
def test_halving_has_a_round_as_soon_as_there_is_a_rival_to_stop(rivals, rounds):
    assert Design("f1", {}, 1, 1, [None] * (1 + rivals), halving=3).rounds == rounds
