"""A sweep's statistics and table, from made-up outcomes."""

import csv
import io
import itertools
import json
import xml.etree.ElementTree as ET

import matplotlib
import numpy as np
import pytest
from scipy import stats

from lm.errors import UserError
from lm.experiment.sweeps import read_sweep
from lm.experiment.sweeps.directory import Design, Entry, Outcome, SweepDirectory
from lm.experiment.sweeps.formats import to_csv, to_latex
from lm.experiment.sweeps.plan import Variant, list_variants
from lm.experiment.sweeps.plot import plot_sweep
from lm.experiment.sweeps.table import judge

HOSTILE = ["=1+1", " @cmd", "[a]_{%}^~\\input#&", "$x^$ <b>\x1b[2J\nnext", '-1,"two"']


def table_of(path, variants, better="lower"):
    """`variants` has, for each name, each seed's figure, or the fields of its outcome."""
    directory, entries = SweepDirectory(path), []
    for name, runs in variants.items():
        entries.append(Entry(Variant(name, {"key": name}, []), 0, {}, {}))
        for seed, run in enumerate(runs):
            fields = run if isinstance(run, dict) else {"figures": {"score": run}}
            directory.record({"key": name}, Outcome(seed, "", **{"status": "finished"} | fields))
    directory.write(
        Design("score", {"score": better}, max(map(len, variants.values())), 1, entries)
    )
    return read_sweep(path)


def verdicts(table):
    return [variant.verdict for variant in table.variants]


@pytest.mark.parametrize(("seeds", "variants"), [(2, 2), (3, 2), (3, 6), (8, 4)])
def test_identical_variants_get_a_false_verdict_in_at_most_one_table_in_twenty(seeds, variants):
    # Sobol's points cover the outcomes evenly, so few tables pin the rate down.
    draws = stats.qmc.MultivariateNormalQMC(np.zeros((variants + 1) * seeds), seed=0).random(2048)
    noise, luck = np.split(draws.reshape(len(draws), -1, seeds), [variants], axis=1)
    tables = [{judge(f[0], other, variants - 1).verdict for other in f[1:]} for f in noise + luck]
    false = np.mean([table != {"cannot tell"} for table in tables])
    assert np.mean(["better" in table for table in tables]) < 0.05
    assert 0.03 < false < 0.05 + np.sqrt(0.05 * 0.95 / len(tables))  # Nor is it needlessly timid.


def test_accuracies_that_differ_alike_by_chance_do_not_make_a_winner():
    accuracies = np.random.default_rng(0).binomial(20, 0.9, (2000, 2, 2)) / 20

    def false(grain):
        return np.mean([judge(a, b, grain=grain).verdict != "cannot tell" for a, b in accuracies])

    assert false(1 / 20) <= 0.05 < false(0)


def test_the_table_is_students_paired_test_with_bonferronis_correction(tmp_path):
    base = np.array([1.0, 2.0, 3.0, 4.0])  # The seeds differ by far more than the variants do.
    gains = {"clear": [-0.1, -0.11, -0.12, -0.1], "marginal": [0.1, 0.2, 0.05, 0.15]}
    gains["bad"] = [0.3, 0.31, 0.3, 0.32]
    runs = {"base": base.tolist()} | {name: (base + x).tolist() for name, x in gains.items()}
    table = table_of(tmp_path / "low", runs)
    assert verdicts(table) == ["baseline", "better", "cannot tell", "worse"]
    assert stats.ttest_rel(runs["marginal"], base).pvalue < 0.05
    for variant in table.variants[1:]:
        test = stats.ttest_rel(runs[variant.name], base)
        assert variant.difference_interval == pytest.approx(test.confidence_interval(1 - 0.05 / 3))
        own = stats.ttest_1samp(runs[variant.name], 0).confidence_interval()
        assert variant.interval == pytest.approx(own)
    turned = table_of(tmp_path / "high", runs, "higher")
    assert verdicts(turned) == ["baseline", "worse", "cannot tell", "better"]


@pytest.mark.parametrize(
    ("base", "other", "verdict", "warning"),
    [
        ([2.0], [1.0], "cannot tell", "One seed"),
        ([2.0, 2.0], [1.0, 1.0], "better", "same figure"),
        ([2.0, 2.0], [2.0, 2.0], "cannot tell", "same figure"),
        ([0.0, 0.0], [0.0, 0.0], "cannot tell", "same figure"),
        ([2.0, 2.0], [2.0000002, 2.0000002], "cannot tell", "same figure"),
        ([2.0, 2.1, 2.2], [1.0], "cannot tell", "2 of the 6 runs have not finished"),
        ([2.0, 2.1, 2.2], [1.0, 1.1, {"status": "diverged", "error": "NaN"}], "failed", "seed 2"),
        ([2.0, 2.1, {"status": "failed", "error": "full"}], [1.0, 1.1, 9.0], "better", "only at"),
        ([{"status": "failed", "error": "full"}] * 2, [1.0, 1.1], "cannot tell", "seed 0, 1, fail"),
        ([2.0] * 2, [{"figures": {"score": 1}, "yardsticks": {"score": "x"}}] * 2, "cannot tell",
         "cannot be compared"),
        ([2.0, 2.1], [2.0, {"figures": {"score": 2.1, "rollbacks": 3}}], "cannot tell", "rollback"),
    ],
)  # fmt: skip
def test_awkward_outcomes(tmp_path, base, other, verdict, warning):
    table = table_of(tmp_path, {"base": base, "other": other})
    assert table.variants[1].verdict == verdict
    assert any(warning in text for text in table.warnings), table.warnings


def test_budgets_are_flagged_only_if_they_differ(tmp_path):
    flops = {"base": 100, "near": 95, "half": 50}
    runs = {name: [{"figures": {"score": 1, "flops": x, "tokens": 7}}] for name, x in flops.items()}
    [warning] = [text for text in table_of(tmp_path, runs).warnings if "Budgets" in text]
    assert warning == "Budgets differ: half has 0.5 times the FLOPs of the baseline."


def test_names_stay_text_in_every_format(tmp_path):
    curve = {"curves": {"$a^$ by $b_$": [[1, 2], [2, 3]]}, "figures": {"score": 1.0}}
    table = table_of(tmp_path, {"base": [2.0, 2.5]} | {name: [curve, 1.0] for name in HOSTILE})
    rows = list(csv.DictReader(io.StringIO(to_csv(table))))
    names = ["base", "'=1+1", "' @cmd", HOSTILE[2], "$x^$ <b> [2J next", "'" + HOSTILE[4]]
    assert [row["variant"] for row in rows] == names
    assert float(rows[1]["difference"]) == -1.25  # A negative number stays a number.

    latex = [line for line in to_latex(table).splitlines() if line.endswith(r"\\")]
    assert len({line.count(" & ") for line in latex}) == 1 and len(latex) == 7
    escaped = r"{[}a]\_\{\%\}\textasciicircum{}\textasciitilde{}\textbackslash{}input\#\&"
    assert latex[4].startswith(escaped + " & ")
    assert latex[5].startswith(r"\$x\textasciicircum{}\$ \textless{}b\textgreater{} {[}2J next &")

    with matplotlib.rc_context({"svg.fonttype": "none"}):
        plot_sweep(table, tmp_path / "plot.svg")
    drawn = set(ET.parse(tmp_path / "plot.svg").getroot().itertext())
    assert {names[4], "$a^$", "$b_$"} <= drawn


@pytest.mark.parametrize(
    ("pattern", "change", "message"),
    [
        ("sweep.json", {"format": 2}, "Upgrade lm"),
        ("sweep.json", {"variants": []}, "damaged"),
        ("sweep.json", {"variants": [{"name": "a"}]}, "damaged"),
        ("sweep.json", {"seeds": None}, "damaged"),
        ("results/*/*.json", {"figures": None}, "Delete it"),
        ("results/*/*.json", {"format": 2}, "Upgrade lm"),
    ],
)
def test_a_damaged_or_newer_file_is_named(tmp_path, pattern, change, message):
    table_of(tmp_path, {"base": [1.0]})
    [file] = tmp_path.glob(pattern)
    file.write_text(json.dumps(json.loads(file.read_text()) | change))
    with pytest.raises(UserError, match=f"{file.name}.*{message}"):
        read_sweep(tmp_path)


def test_a_grid_crosses_the_named_variants_and_begins_with_the_baseline():
    variants = list_variants({"x": {"a": 1}, "y": {}}, {"b": [2, 1], "c": ["u", "u"]}, {}, 0)
    assert len({variant.name for variant in variants}) == 8
    assert variants[0] == ("x b=2 c=u", {"a": "1", "b": "2", "c": "u"}, [])


def test_random_search_keeps_its_draws_as_it_grows():
    vary = {"rate": ["0.01", "1e-4..1"], "layers": ["2", "1..8"], "norm": ["rms", "layer"]}
    few, many = ([v.settings for v in list_variants({}, vary, {}, n)] for n in (3, 200))
    assert few == many[:4] and len(many) == 201
    assert few[0] == {"rate": "0.01", "layers": "2", "norm": "rms"}
    logs = np.log10([float(point["rate"]) for point in many[1:]])
    assert stats.kstest(logs, "uniform", (-4, 4)).pvalue > 0.01
    assert {point["layers"] for point in many} == set("12345678")
    small = list_variants({}, {"a": ["1", "2"], "b": ["3", "4"]}, {}, 10)
    assert sorted(tuple(v.settings.values()) for v in small) == list(itertools.product("12", "34"))
