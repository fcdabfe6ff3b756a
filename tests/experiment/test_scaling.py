"""Scaling laws: the fit on runs that follow a known law, and the ladder for a corpus."""

import json
import math
from types import SimpleNamespace

import numpy as np
import pytest
from scipy import optimize

import lm
from lm.errors import UserError
from lm.experiment.sweeps import law, read_sweep
from lm.experiment.sweeps.directory import Design, Entry, Outcome, SweepDirectory
from lm.experiment.sweeps.formats import to_json, to_text
from lm.experiment.sweeps.ladder import climb
from lm.experiment.sweeps.law import Law, Rungs, fit_law
from lm.experiment.sweeps.plan import Ladder, Variant
from lm.experiment.sweeps.plot import plot_sweep
from support import call_lm, made_up_prose

TRUTH = Law(1.82, 482.0, 0.35, 2085.0, 0.37)  # About Chinchilla's.
BUDGETS = np.repeat([1e17, 3e17, 9e17], 5)
SIZES = np.sqrt(BUDGETS / 120) * np.tile([0.3, 0.55, 1, 1.8, 3.2], 3)
TOKENS = BUDGETS / 6 / SIZES

SMALL_LADDER = """
import lm
from lm.experiment.sweeps import Ladder

SWEEP = lm.experiment.Sweep(seeds=1, ladder=Ladder((0.2, 0.5), (0.4, 0.7, 1.3, 2.5), 10))

def get_config():
    return lm.load_config("scaling", {"model.layers": 0, "optimizer.name": "adam"})
"""


@pytest.mark.parametrize("truth", [TRUTH, Law(0.5, 12.0, 0.1, 20.0, 0.11, 0.3)])
def test_an_exact_law_is_found_and_its_best_size_is_the_least_loss(monkeypatch, truth):
    monkeypatch.setattr(law, "RESAMPLES", 2)
    found = fit_law(SIZES, TOKENS, truth.loss(SIZES, TOKENS)).law
    assert found == pytest.approx(truth, rel=0.02)
    search = optimize.minimize_scalar(
        lambda x: truth.loss(math.exp(x), 1e20 / 6 / math.exp(x)), (15, 25)
    )
    assert found.best_size(1e20) == pytest.approx(math.exp(search.x), rel=0.01)


def coverage(ladders, noise=0.003):
    """How often the intervals hold the true exponents and best size, and a new run's loss."""
    rng, hits, larger = np.random.default_rng(0), [], (SIZES[-1], 3 * TOKENS[-1])
    for _ in range(ladders):
        luck = np.exp(rng.normal(0, noise, len(SIZES) + 1))
        fit = fit_law(SIZES, TOKENS, TRUTH.loss(SIZES, TOKENS) * luck[1:])
        constants = fit.constants()
        claims = [
            (constants["alpha"], TRUTH.alpha),
            (constants["beta"], TRUTH.beta),
            (fit.estimate([each.best_size(1e20) for each in fit.laws]), TRUTH.best_size(1e20)),
            (fit.predict(*larger), TRUTH.loss(*larger) * luck[0]),
        ]
        hits.append([claim.low <= truth <= claim.high for claim, truth in claims])
    return np.mean(hits, 0)


def test_the_intervals_hold_the_truth(monkeypatch):
    monkeypatch.setattr(law, "RESAMPLES", 40)  # So few make the intervals a little narrow.
    assert coverage(6).mean() > 0.8


def ladder_in(path, losses, corpus=1e12):
    """The last run is three times as long as the one before."""
    sizes, tokens = [*SIZES, SIZES[-1]], [*TOKENS, 3 * TOKENS[-1]]
    directory, entries, budgets = SweepDirectory(path), [], [*BUDGETS.tolist(), 2.7e18]
    for index, loss in enumerate(losses(np.array(sizes), np.array(tokens))):
        settings = {"model.width": str(round(math.sqrt(sizes[index] / 24))), "n": str(index)}
        entries.append(Entry(Variant(f"{budgets[index]} FLOPs, {index}", settings, []), 0, {}, {}))
        figures = {"loss": loss, "parameters": sizes[index], "tokens": tokens[index]}
        if math.isfinite(loss):
            directory.record(settings, Outcome(0, "", "finished", "", figures))
    rungs = Rungs(budgets, 2.7e18, corpus, 4, [24, 0, 0], 8)
    directory.write(Design("loss", {"loss": "lower"}, 1, 1, entries, rungs=rungs))
    return path


def test_the_largest_run_is_held_out_and_a_miss_is_owned_up_to(tmp_path, monkeypatch):
    monkeypatch.setattr(law, "RESAMPLES", 5)
    lawful = read_sweep(ladder_in(tmp_path / "a", TRUTH.loss), [1e19])
    assert abs(lawful.scaling.error) < 1e-4 and not lawful.warnings
    [advice] = lawful.scaling.advice
    assert 6 * advice.parameters.value * advice.tokens.value == pytest.approx(1e19)
    assert 24 * advice.width**2 == pytest.approx(TRUTH.best_size(1e19), rel=0.02)
    assert "off the measured" in str(to_text(lawful))
    assert json.loads(json.dumps(to_json(lawful)))["scaling"]["advice"][0]["flops"] == 1e19
    plot_sweep(lawful, tmp_path / "law.svg")

    bent = ladder_in(tmp_path / "b", lambda *x: TRUTH.loss(*x) * [*[1] * 15, 1.1], corpus=1e9)
    bent = read_sweep(bent, [1e21])
    assert bent.scaling.law == lawful.scaling.law
    for words in ("missed the held-out run by -9.1%", "370 times the largest", "gather more"):
        assert words in " ".join(bent.warnings)


@pytest.mark.parametrize("finished", [7, 15])
def test_an_unfinished_ladder_has_a_law_once_it_can(tmp_path, monkeypatch, finished):
    monkeypatch.setattr(law, "RESAMPLES", 5)
    known = np.where(np.arange(16) < finished, 1, np.nan)
    table = read_sweep(ladder_in(tmp_path, lambda *x: TRUTH.loss(*x) * known))
    if finished < law.FEWEST_POINTS:
        assert table.scaling is None and "no law until" in table.warnings[-1]
    else:
        truth = TRUTH.loss(SIZES[-1], 3 * TOKENS[-1])
        assert table.scaling.predicted.value == pytest.approx(truth, rel=1e-3)
        assert table.scaling.measured is None


def test_a_ladder_shrinks_to_fit_its_corpus_or_is_refused(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "own.py").write_text(SMALL_LADDER)
    (tmp_path / "text.txt").write_text(made_up_prose(6000))
    keys = {"data.train": "text.txt", "data.group_copies": False}
    table = lm.sweep("own.py", "sweep", overrides=keys, dry_run=True)
    assert "too few for a ladder up to 5e+11 FLOPs" in " ".join(table.warnings)
    widths, steps = np.array([list(map(int, v.settings.values())) for v in table.variants]).T
    tokens, corpus = steps * 16 * 32, 0.9 * (tmp_path / "text.txt").stat().st_size
    assert 0.7 * 4 * corpus < tokens.max() <= 4 * corpus
    flops = 6 * (lm.text.ByteTokenizer.vocab_size + 1) * widths * tokens
    assert flops / flops[-1] == pytest.approx([0.2] * 4 + [0.5] * 4 + [1], rel=0.01)
    assert widths[-1] == widths.max()

    (tmp_path / "text.txt").write_text(made_up_prose(100))
    with pytest.raises(UserError, match=r"text\.txt is too small for a scaling law"):
        lm.sweep("own.py", "sweep", overrides=keys)
    assert not (tmp_path / "sweep").exists()


def test_a_ladder_of_experts_spends_its_budgets_on_the_active_parameters():
    keys = {"model.layers": 1, "model.mlp.experts": 16, "train.epochs": 1e6}
    config = lm.load_config("text:moe", keys | {"mesh.expert": 8})  # As for a launcher.
    plan = SimpleNamespace(tokenizer=lm.text.ByteTokenizer(), steps_per_epoch=100)
    variants, rungs = climb(Ladder(), config, lambda _: plan)
    widths, steps = np.array([list(settings.values()) for settings in variants.values()]).T
    # Attention, two experts of three matrices, the router and the table. Norms are left out.
    active = (4 + 2 * 3) * widths**2 + (16 + plan.tokenizer.vocab_size) * widths
    flops = 6 * active * steps * config.train.batch_size * config.data.context
    assert flops == pytest.approx(rungs.budgets, rel=0.02)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--config=scaling --vary=model.layers=2,3", "chooses its own widths"),
        ("--config=scaling --config.train.steps=9", "leave out train.steps"),
        ("--config=scaling --flops=lots", "takes numbers"),
        ("--config=scaling --flops=nan", "from 1 to 1e30"),
        ("--config=scaling", "no text to train on"),
        ("--config=text --flops=1e15", "--config=scaling"),
    ],
)
def test_a_mistake_is_refused(tmp_path, flags, message):
    assert message in call_lm("sweep", f"--workdir={tmp_path}", *flags.split(), status=2).stderr
