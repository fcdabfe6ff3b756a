"""The page, from histories that are written by hand."""

import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import lm
from lm.errors import UserError
from lm.experiment.sweeps import read_sweep
from lm.readable import short
from lm.ui.charts import Scale
from pages import HOSTILE, Page, read_off, text_of, write_run, write_sweep
from support import call_lm, files_of

FALLING = np.linspace(4, 2, 10)
CLASSIFIER = {"call": "lm.kinds.classifier.Classification"}
ROLLBACK = {"event": "rollback", "step": 9, "onset": 7, "to": 4, "rate_factor": 0.5, "cause": "up"}


@pytest.fixture
def page(tmp_path):
    return lambda *directories: Page(tmp_path / "page.html", directories, models=0)


def test_a_sweep_shows_its_whole_table_with_the_verdict_first(tmp_path, page):
    variants = {
        "base": [2.0, 2.1, 2.2],
        "good": [1.0, 1.11, 1.2],
        "same": [2.1, 2.0, 2.21],
        "wild": [2.0, "diverged", "failed"],
    }
    shown = page(write_sweep(tmp_path / "sweep", variants))
    assert shown.headline == "good is better than the baseline."
    header, rows = read_sweep(tmp_path / "sweep").cells()
    halves = zip(shown.table("Results"), shown.table("Other figures and cost"), strict=True)
    assert [first + second[1:] for first, second in halves] == [header, *rows]
    assert shown.texts("badge")[:4] == ["baseline", "better", "cannot tell", "failed"]
    for text in ("10 finished, 1 diverged, 1 failed", "Why wild diverged.", "Why wild failed."):
        assert text in shown.text
    assert "Loss" in shown.titles
    assert shown.table("Config keys that differ")[1:3] == [["base", "0"], ["good", "1"]]
    zero = float(shown.all("zero")[0].get("x1")[:-1])
    good, same = ([float(bar.get(end)[:-1]) for end in ("x1", "x2")] for bar in shown.all("span"))
    assert good[1] < zero and same[0] < zero < same[1]
    ticks = [(float(t.get("x")[:-1]), float(t.text)) for t in shown.all("scale")[0].iter("text")]
    read = np.polyval(np.polyfit(*zip(*ticks, strict=True), 1), good)
    assert read == pytest.approx(
        read_sweep(tmp_path / "sweep").variants[1].difference_interval, abs=0.01
    )


@pytest.mark.parametrize(
    ("other", "headline"),
    [
        ([2.1, 2.0, 2.2], "No variant is clearly better or worse than the baseline."),
        ([3.0, 3.11, 3.2], "other is worse than the baseline."),
        (
            [2.0, "waiting", "waiting"],
            "No variant is clearly better or worse than the baseline so far.",
        ),
        (["failed"] * 3, "No variant could be compared with the baseline."),
    ],
)
def test_the_headline_claims_no_more_than_the_table(tmp_path, page, other, headline):
    sweep = write_sweep(tmp_path / "sweep", {"base": [2.0, 2.1, 2.2], "other": other})
    assert page(sweep).headline == headline


def test_a_sweep_that_has_only_begun_and_one_with_a_damaged_run(tmp_path, page):
    assert "2 runs: 2 waiting" in page(write_sweep(tmp_path / "new", {"a": ["waiting"] * 2})).text
    next(write_sweep(tmp_path / "hurt", {"a": [1.0, 2.0]}).rglob("config.json")).write_text("{")
    assert "config.json is damaged" in page(tmp_path / "hurt").texts("trouble")[0]


@pytest.mark.parametrize(
    ("axis", "per_step"), [("step", 1), ("tokens", 8), ("flops", 1000), ("seconds", 2)]
)
def test_seeds_give_a_mean_in_a_band_on_each_axis(tmp_path, page, axis, per_step):
    for seed, shift in enumerate([0, 0.3, 1.2]):
        write_run(tmp_path / f"runs/s{seed}", FALLING + shift, seed=seed)
    line = page(tmp_path / "runs").lines("Training loss", axis)["s0, s1, s2"]
    np.testing.assert_allclose(line["path"][:, 0] / per_step, np.arange(1, 11), atol=0.01)
    np.testing.assert_allclose(line["path"][:, 1], FALLING + 0.5, atol=0.01)
    np.testing.assert_allclose(line["band"][:, 1], [*FALLING, *FALLING[::-1] + 1.2], atol=0.01)


def test_a_seed_that_stops_early_is_drawn_apart_and_a_blow_up_does_not_set_the_scale(
    tmp_path, page
):
    blown = [{"event": "diverged", "step": 3, "cause": "the loss rose"}]
    write_run(tmp_path / "runs/whole", FALLING)
    write_run(tmp_path / "runs/going", FALLING[:5] + 1, steps=10, seed=1)
    write_run(tmp_path / "runs/blown", [4, 5, 1e30], steps=10, seed=2, events=blown)
    shown = page(tmp_path / "runs")
    lines = shown.lines("Training loss")
    np.testing.assert_allclose(lines["whole"]["path"][:, 1], FALLING, atol=0.01)
    np.testing.assert_allclose(lines["going"]["path"][:, 1], FALLING[:5] + 1, atol=0.01)
    assert [row[1] for row in shown.table("Runs")[1:]] == ["finished", "unfinished", "diverged"]
    assert shown.texts("trouble") == ["diverged blown From step 3 the loss rose."]


@pytest.mark.parametrize(("axis", "place"), [("step", 7), ("tokens", 56)])
def test_a_rollback_is_marked_where_its_spike_began(tmp_path, page, axis, place):
    shown = page(write_run(tmp_path / "run", FALLING, events=[ROLLBACK]))
    chart = shown.chart("Gradient norm", axis)
    [mark] = shown.all("rollback", chart)
    assert read_off(chart, "x", float(mark.get("x1")[:-1])) == pytest.approx(place, rel=0.01)
    assert shown.table("Events")[1][2] == "Rolled back to step 4, at 0.5 times the rate: up."


def test_losses_that_do_not_compare_get_no_winner(tmp_path, page):
    first = write_run(tmp_path / "a", FALLING, width=1, depth=1)
    second = write_run(tmp_path / "b", FALLING - 1, width=2, depth=1)
    shown = page(first, second, first)
    assert shown.headline == "b has the lowest validation loss, 1.000."
    assert shown.table("Config keys that differ") == [["", "width"], ["a", "1"], ["b", "2"]]
    shown = page(first, write_run(second, FALLING - 1, tokenizer="another", width=2))
    assert shown.headline == "2 runs: 2 finished."
    assert "differ in their tokenizer" in shown.text


def test_classifiers_are_ranked_by_accuracy_and_not_by_loss(tmp_path, page):
    for name, loss, error in ("timid", 0.5, 0.3), ("bold", 0.9, 0.1):
        more = {"valid_error": error}
        write_run(tmp_path / "runs" / name, [loss] * 5, more=more, problem=CLASSIFIER, name=name)
    shown = page(tmp_path / "runs")
    assert shown.headline == "bold has the highest validation accuracy, 0.9000."
    assert [row[::2][:2] for row in shown.table("Runs")] == [
        *(["run", "accuracy"], ["bold", "0.9000"], ["timid", "0.7000"])
    ]


def test_no_two_runs_look_alike_among_the_keys_that_differ(tmp_path, page):
    models = {"a": {"call": "A", "k": 1}, "b": {"call": "A", "k": 2}, "c": {"call": "B"}}
    for name, model in (models | {"d": {"call": "B", "new": 1}, "e": {"call": "B"}}).items():
        write_run(
            tmp_path / "runs" / name, FALLING, model=model, valid=name if name == "e" else "v"
        )
    _, *rows = page(tmp_path / "runs").table("Config keys that differ")
    assert len({tuple(row[1:]) for row in rows}) == len(rows) == 5


def test_sources_share_a_plot_and_the_experts_loads_are_summed_up(tmp_path, page):
    more = {"valid_loss/web": 1.0, "valid_loss/code": 3.0, "epochs/web": 0.5, "epochs/code": 2.0}
    more |= {f"expert_load/stack/layer_0/mlp/{n}": x for n, x in enumerate([0.1, 0.2, 0.3, 0.4])}
    shown = page(write_run(tmp_path / "a", FALLING, more=more | {"benchmark_accuracy/blimp": 0.6}))
    assert list(shown.lines("Validation loss")) == ["all", "web", "code"]
    for title, value in {
        "Load of the busiest expert": 1.6,
        "Load of the idlest expert": 0.4,
        "Benchmark accuracy: blimp": 0.6,
    }.items():
        np.testing.assert_allclose(shown.lines(title)["a"]["path"][:, 1], value, atol=0.01)
    shown = page(tmp_path / "a", write_run(tmp_path / "b", FALLING, more=more, width=2))
    assert (
        list(shown.lines("Validation loss: code")) == list(shown.lines("Epochs: web")) == ["a", "b"]
    )


def test_a_copy_of_a_run_is_not_a_second_seed(tmp_path, page):
    shutil.copytree(write_run(tmp_path / "x/run", FALLING), tmp_path / "y/run")
    assert page(tmp_path / "x/run", tmp_path / "y/run").texts("key") == ["x/run", "y/run"]


@pytest.mark.parametrize("losses", [[], [0.0], [None, None], [1.0, None, -1.0], [1e-300, 1e30]])
def test_odd_histories_draw_no_nonsense(tmp_path, page, losses):
    shown = page(write_run(tmp_path / "run", losses, steps=5, events=[ROLLBACK]))
    assert shown.headline.startswith("Unfinished")
    values = [value for element in shown.root.iter() for value in element.attrib.values()]
    assert not [value for value in values if "nan" in value or "inf%" in value]


def test_a_long_run_gives_a_small_page_that_keeps_a_lone_spike(tmp_path, page):
    losses = np.full(100_000, 2.0)
    losses[54_321] = 6
    shown = page(write_run(tmp_path / "run", losses))
    assert shown.path.stat().st_size < 100_000
    band = shown.lines("Gradient norm")["run"]["band"]
    assert band[band[:, 1].argmax()] == pytest.approx([54_321, 6], rel=0.01)


def test_a_large_sweep_gives_a_small_page_with_the_best_in_colour(tmp_path, page):
    variants = {f"v{n}": [3 - n / 50, 3.01 - n / 50] for n in range(25)}
    shown = page(write_sweep(tmp_path / "sweep", variants, rows=200))
    assert shown.path.stat().st_size < 500_000
    assert len(shown.lines("Training loss")) == 25
    *named, rest = map(text_of, shown.all("legend")[0])
    assert named == [f"v{n}" for n in (0, *range(16, 25))] and rest.startswith("15 others")


def test_names_and_settings_stay_text(tmp_path, page):
    def tags(names):
        folder = tmp_path / str(len(names[0]))
        sweep = write_sweep(folder / "sweep", {name: [1.0, "failed"] for name in names})
        runs = [
            write_run(folder / name.replace("/", "|"), FALLING, **{name: name}) for name in names
        ]
        shown = page(sweep, *runs)
        return shown, [(element.tag, list(element.attrib)) for element in shown.root.iter()]

    shown, hostile = tags(HOSTILE)
    assert sorted(hostile) == sorted(tags(list("abcdefg"))[1])
    for name in HOSTILE:
        assert name in map(text_of, shown.root.iter("td"))


def test_invisible_characters_are_spelt_out_and_those_of_a_script_are_kept(tmp_path, page):
    name = "a\x1b[2J\u202eb\udcff \u0645\u06cc\u200c\u0631\u0648\u0645"
    shown = page(write_run(tmp_path / name, FALLING))
    assert shown.table("Runs")[1][0] == r"a\x1b[2J\u202eb\udcff " + name[-6:]


def test_the_command_needs_no_jax_for_curves_and_touches_no_run(tmp_path):
    sweep = write_sweep(tmp_path / "sweep", {"a": [1.0, 1.1]})
    before = files_of(sweep)
    words = ["report", "sweep", "--models=0", "--json"]
    script = f"import sys, lm.cli.main as m; m._exit_status({words}); print('jax' in sys.modules)"
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True)
    assert done.stdout.split(b"\n")[:2] == [b'{"output": "report.html"}', b"False"], done.stderr
    assert files_of(sweep) == before
    assert sorted(os.listdir(tmp_path)) == ["report.html", "sweep"]


def test_only_a_report_is_replaced_and_only_by_a_whole_one(tmp_path, monkeypatch):
    run, output = write_run(tmp_path / "run", FALLING), tmp_path / "new/page.html"
    lm.report(run, output, models=0)
    lm.report(write_run(run, FALLING[:7]), output, models=0)
    assert "Finished 7 steps" in (earlier := output.read_text())
    monkeypatch.setattr(os, "fsync", lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        lm.report(write_run(run, FALLING), output, models=0)
    assert files_of(output.parent) == {output: earlier.encode()}
    os.mkfifo(tmp_path / "pipe")
    before = files_of(tmp_path)
    for taken, cause in {"run/config.json": "exists", "run": "folder", "pipe": "a file"}.items():
        with pytest.raises(UserError, match=cause):
            lm.report(run, tmp_path / taken, models=0)
    assert files_of(tmp_path) == before


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "Name at least one run"),
        (["run", "gone"], "gone does not exist"),
        (["run/config.json"], "is not a run or a sweep"),
        (["imported"], "is not a run or a sweep"),
        (["run", "--outptu=x"], "Did you mean --output?"),
        (["run", "--models=-1"], "--models"),
        (["run", "--output=run/config.json/page.html"], "Choose another path"),
    ],
)
def test_bad_arguments(tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    write_run(tmp_path / "run", FALLING)
    (tmp_path / "imported").mkdir()
    (tmp_path / "imported/config.json").write_text(json.dumps({"model_type": "gpt2"}))
    assert message in call_lm("report", "--models=0", *arguments, status=2).stderr
    assert not (tmp_path / "report.html").exists()


@given(st.lists(st.floats(-1e30, 1e30, width=64), min_size=1, max_size=4), st.booleans())
def test_any_scale_holds_its_values_and_has_a_few_distinct_ticks(values, log):
    scale = Scale.around(np.array(values), log)
    shares = scale.share(np.array(values + scale.ticks()))
    assert np.all((shares > -1e-6) & (shares < 1 + 1e-6))
    assert 2 <= len({short(tick, 7) for tick in scale.ticks()}) == len(scale.ticks()) <= 7
