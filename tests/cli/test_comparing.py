"""`lm compare` by any metric, with prompted models and files of predictions, and its tables."""

import csv
import io
import json
from pathlib import Path

import pytest

import lm
import made_up
from lm.metrics import score_translations
from support import call_lm

DATA, PROMPT = "--data=reviews.csv", ("--labels=negative=bad,positive=great", "--template={text}")


@pytest.fixture(scope="module", autouse=True)
def labels(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("compared"))
        made_up.write_files(Path(), 60)
        lm.sweep("classify:linear", "sweep", seeds=1, overrides={"data.train": "reviews.csv"})
        lm.train(lm.load_config("text:ngram", {"data.train": "book.txt"}), "ngram")
        texts = made_up.sentences(60, 0)
        Path("always.txt").write_text("Positive\n" * 60)
        rows = (f"{text},positive,{made_up.label(text)}\n" for text in sorted(texts))
        Path("sorted.csv").write_text("text,label,prediction\n" + "".join(rows))
        yield list(map(made_up.label, texts))


def compared(*arguments):
    return json.loads(call_lm("compare", *arguments, "--json").stdout)["models"]


def test_files_and_a_prompted_model_stand_beside_a_sweeps_best(labels):
    sides = "sweep", "ngram", "always.txt", "sorted.csv"
    found = compared(*sides, DATA, "--metric=f1", "--names=a,b,c,d", *PROMPT)
    a, b, c, d = sorted(found, key=lambda row: row["model"])
    chosen = call_lm(
        "choose", "--model=ngram", "--input=reviews.csv", *PROMPT, "--summary", "--json"
    )
    share = labels.count("positive") / 60
    assert a["value"] == d["value"] == 1 and d["p_value"] == 1
    assert b["value"] == pytest.approx(json.loads(chosen.stdout)["f1"])
    assert c["value"] == pytest.approx(share / (1 + share))
    assert c["verdict"] == "worse" and c["p_value"] < 0.001


def test_files_alone_are_labels_numbers_or_translations_by_the_metric():
    assert compared("always.txt", "sorted.csv", DATA)[0]["accuracy"] == 1
    Path("3.txt").write_text("3\n" * 60)
    Path("9.txt").write_text("9\n" * 60)
    assert compared("9.txt", "3.txt", "--data=stars.csv", "--metric=rmse")[0]["model"] == "3.txt"
    _, worse = compared("train.en", "train.de", "--data=pairs.tsv", "--metric=chrf")
    both = (Path(f"train.{side}").read_text().splitlines() for side in ("de", "en"))
    assert worse["value"] == pytest.approx(score_translations(*both).chrf)


@pytest.mark.parametrize(
    ("header", "row", "cause"),
    [
        ("ID,prediction", "{id},{guess}", ""),
        ("premise,hypothesis,label,Predicted label", "{a},{b},{true},{guess}", ""),
        ("premise,hypothesis,pred", "{a}  ,{b},{guess}", ""),
        ("premise,hypothesis,pred", "{a}{slip},{b},{guess}", "not in the order"),
        ("premise,hypothesis,pred", "{a},{b},{guess}\n{a},{b},7", "other predictions too"),
        ("id,label,bert,svm", "{id},{true},{guess},{guess}", "Name that field"),
        ("id,bert_pred,svm_pred", "{id},{true},{guess}", "Name that field"),
        ("id,prediction", "{id},{shifted}", "number the classes in another way"),
    ],
)
def test_shuffled_predictions_are_matched_or_refused(header, row, cause):
    rows = [
        {"id": i, "a": f"text {i // 2}", "b": f"other {i}", "true": i % 3, "shifted": i % 3 + 1}
        | {"guess": i % 3 if i < 9 else (i + 1) % 3, "slip": "" if i else "s"}
        for i in range(12)
    ]
    data = ("{id},{a},{b},{true}\n".format(**each) for each in rows)
    Path("nli.csv").write_text("id,premise,hypothesis,label\n" + "".join(data))
    Path("zeros.txt").write_text("0\n" * 12)
    Path("theirs.csv").write_text("\n".join([header, *(row.format(**x) for x in rows[::-1])]))
    arguments = "theirs.csv", "zeros.txt", "--data=nli.csv"
    if cause:
        assert cause in call_lm("compare", *arguments, status=2).stderr
    else:
        assert compared(*arguments)[0]["accuracy"] == 0.75


def test_every_format_has_the_figures_and_keeps_a_name_as_text():
    name = "=a_b|<i>&%"
    found = lm.compare(["sweep", "always.txt"], "reviews.csv", metric="f1", names=["x", name])
    worse, tables = found.models[1], {}
    for format in ("markdown", "latex", "csv"):
        flags = DATA, "--metric=f1", f"--names=x,{name}", f"--format={format}"
        tables[format] = call_lm("compare", "sweep", "always.txt", *flags).stdout
        assert tables[format] == lm.comparison_table(found, format)
    _, row = csv.DictReader(io.StringIO(tables.pop("csv")))
    assert (row["model"], float(row["low"])) == (f"'{name}", worse.interval.low)
    names = (
        r"=a_b\|\<i\>\&%",
        r"=a\_b\textbar{}\textless{}i\textgreater{}\&\%",
        "=a_b|&lt;i&gt;&amp;%",
    )
    for shown, table in zip(names, [*tables.values(), found._repr_html_()], strict=True):
        assert shown in table and f"{worse.interval.high:.4f}]" in table


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["sweep", "ngram"], "give --labels"),
        (["sweep", "always.txt", "--metric=f2"], "f1"),
        (["sweep", "always.txt", "--metric=ece"], "no probabilities"),
        (["sweep", "test.en"], "8 predictions"),
        (["sweep", "train.en"], "none of the labels"),
        (["sweep", "always.txt", "--names=a"], "2 different names"),
    ],
)
def test_mistakes_are_named(arguments, cause):
    assert cause in call_lm("compare", *arguments, DATA, status=2).stderr


def test_language_models_are_ranked_by_the_metric_that_is_asked_for():
    found = lm.compare(["ngram", "ngram"], "book.txt", metric="bits_per_byte")
    assert found.models[0].value == found.models[0].evaluation.bits_per_byte
