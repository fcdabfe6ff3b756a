"""Sweeps as a user runs them. Most are of counted models, which take no time to train."""

import csv
import json
import random
import shutil
import signal
import subprocess
import sys
import time

import filelock
import pytest

import lm
from lm.cli.sweep import _split
from lm.errors import UserError
from lm.experiment import builtin_configs
from lm.experiment.configs import config_module
from lm.experiment.sweeps import read_sweep, runner
from lm.experiment.sweeps.checks import Recipe
from lm.experiment.sweeps.plan import list_variants
from lm.training.processes import LOCK_FILE
from support import LM, call_lm, files_of, made_up_prose, train_flags

OWN_SWEEP = """
import lm

def size(model, data, config):
    order = config.model.order
    return {"near_three": -abs(order - 3), "square by order": [(order, order**2)]}

SWEEP = lm.experiment.Sweep(
    {
        "wide": {"model.order": [1, 3, 5]},
        "narrow": {"model.order": [1, 2], "model.smoothing": "absolute"},
    },
    seeds=2, metric="near_three", measure=size, better={"near_three": "higher"},
)

def get_config():
    return lm.load_config("text:ngram", {"tokenizer.kind": "chars"})
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "text.txt").write_text(made_up_prose(200))
    (tmp_path / "other.txt").write_text(made_up_prose(50, seed=1))
    return tmp_path


@pytest.fixture
def trained(monkeypatch):
    """The order and seed of each run that is trained. An order of 7 runs out of memory, once."""
    runs = []

    def train(config, workdir):
        runs.append((config.model.order, config.seed))
        if runs.count((7, 0)) == 1 and runs[-1] == (7, 0):
            raise MemoryError("Cannot allocate 1 TB")
        return lm.train(config, workdir)

    monkeypatch.setattr(runner, "train", train)
    return runs


def counted(*flags, status=0):
    shared = ["--config=text:ngram", "--config.data.train=text.txt", "--workdir=sweep"]
    kind = "--config.tokenizer.kind=chars"
    return call_lm("sweep", *shared, kind, "--seeds=2", *flags, status=status)


def variants_of(done):
    return json.loads(done.stdout)["variants"]


def verdicts(done):
    return [variant["verdict"] for variant in variants_of(done)]


def test_a_sweep_grows_and_never_repeats_a_run(folder, trained):
    first = counted("--vary=model.order=2,4", "--config.seed=5", "--json")
    assert verdicts(first) == ["baseline", "better"]
    assert trained == [(2, 5), (4, 5), (2, 6), (4, 6)]
    shutil.move("sweep", "moved")
    more = ["--vary=model.order=2,1,4", "--config.seed=5", "--seeds=3", "--workdir=moved"]
    assert verdicts(counted(*more, "--json")) == ["baseline", "worse", "better"]
    assert trained[4:] == [(1, 5), (1, 6), (2, 7), (1, 7), (4, 7)]
    rows = list(csv.DictReader(counted(*more, "--format=csv").stdout.splitlines()))
    assert float(rows[2]["mean"]) == variants_of(first)[1]["mean"]
    assert "model.order=4 & 3 of 3" in counted(*more, "--format=latex").stdout
    assert "Budgets differ" in counted(*more, "--plot=sweep.svg").stdout
    assert len(trained) == 9 and (folder / "sweep.svg").exists()
    script = "import sys, lm.experiment.sweeps as s; s.read_sweep('moved'); print(*sys.modules)"
    assert "jax" not in subprocess.check_output([sys.executable, "-c", script], text=True).split()


def test_tokenizers_are_compared_in_bits_per_byte_unless_one_skips_text():
    done = counted(
        "--vary=tokenizer.kind=chars,bpe,words", "--config.data.valid=other.txt", "--json"
    )
    for variant in variants_of(done):
        model = lm.load(f"sweep/{variant['runs'][0]['workdir']}")
        assert variant["mean"] == pytest.approx(lm.evaluate(model, "other.txt").bits_per_byte)
    assert [variant["comparable"] for variant in variants_of(done)] == [True, True, False]
    assert verdicts(done)[1:] in (["better", "cannot tell"], ["worse", "cannot tell"])


def test_a_classifier_is_not_judged_on_rows_that_it_was_refitted_to(folder):
    rows = "".join(f"word{n},{random.Random(n).choice('ab')}\n" for n in range(100))
    (folder / "rows.csv").write_text(f"text,label\n{rows}")
    keys = {"data.train": "rows.csv"}
    table = lm.sweep(
        "classify:linear", "sweep", {"problem.refit": [False, True]}, 2, overrides=keys
    )
    assert (table.metric, table.higher_is_better) == ("accuracy", True)
    assert table.variants[1].difference == 0
    refitted = lm.evaluate(lm.load(table.variants[1].runs[0].workdir), "rows.csv")
    assert refitted.accuracy > table.variants[1].mean + 0.2


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--vary=model.ordr=1,2", "Did you mean model.order?"),
        ("--vary=model.order=2,x", "must be a whole number"),
        ("--vary=model.order=2,3,0", "With model.order=0: An n-gram's order"),
        ("--vary=tokenizer.kind=chars,bpee", "Did you mean bpe?"),
        ("--vary=data.train=text.txt,missing.txt", "missing.txt"),
        ("--vary=data.train=text.txt,other.txt", "one --config.data.valid"),
        ("--vary=data.valid=text.txt,other.txt", "validation data is not that of"),
        ("--vary=config=text:ngram,word2vec", "another kind of model"),
        ("--vary=seed=0,-1", "seed must be"),
        ("--vary=model.order", "KEY=V1,V2"),
        ("--vary=model.order=(1,2", "closing )"),
        ("--vary=model.order=1 --vary=model.order=2", "twice"),
        ("--vary=model.order=1 --tune=model.order=2,3", "two ways"),
        ("--vary=model.order=1,2..5", "--samples"),
        ("--vary=model.order=2..5 --samples=2", "baseline"),
        ("--vary=\x1b[2J]=1", r"no key \x1b[2J]"),
        ("--tune=model.order=2,0", "order must be"),
        ("--seeds=0", "--seeds"),
        ("--metric=bits_per_bite", "Did you mean bits_per_byte?"),
        ("--plot=plot.gif", "Cannot write a figure"),
        ("--seed=1", "Did you mean --seeds?"),
        ("--json --format=csv", "not both"),
        ("--nodes=2", "Add --launcher"),
        ("--launcher=slum", "Did you mean slurm?"),
        ("--num_processes=2", "--launcher"),
        ("--workdir=.", "not a sweep"),
    ],
)
def test_a_mistake_is_refused_before_anything_is_written(folder, flags, message):
    before = files_of(folder)
    assert message in counted(*flags.split(), status=2).stderr
    assert files_of(folder) == before


def test_values_may_hold_commas():
    assert _split('(1,2), [3,(4,5)],"lstm,local",,"a)"') == [
        "(1,2)",
        "[3,(4,5)]",
        "lstm,local",
        "",
        "a)",
    ]


def test_another_sweep_is_kept_out(folder):
    same = "--vary=model.order=1,2"
    counted(same)
    before = files_of(folder / "sweep")
    for flags, message in {
        "--vary=model.order=1,3": "model.order=2: there, and not here",
        f"{same} --seeds=1": "--seeds: 2 there",
        f"{same} --valid_bytes=99": "--valid_bytes",
        f"{same} --config.model.smoothing=absolute": "'kneser_ney' there, 'absolute' here",
        f"{same} --config.data.train=other.txt": "data.train: its content",
    }.items():
        assert message in counted(*flags.split(), status=2).stderr
    with filelock.FileLock(folder / "sweep" / LOCK_FILE):
        assert "locked" in counted(same, "--seeds=3", status=2).stderr
    assert "4 of the 8 runs" in counted(same, "--seeds=4", "--dry_run").stdout
    assert files_of(folder / "sweep").items() - before.items() <= {(folder / "sweep/.lock", b"")}


def test_a_failed_run_is_listed_and_tried_again(trained):
    done = counted("--vary=model.order=2,7,3")
    assert "1 of 2, 1 failed" in done.stdout and "seed 0, failed: MemoryError" in done.stdout
    assert [v.verdict for v in read_sweep("sweep").variants] == ["baseline", "failed", "better"]
    assert verdicts(counted("--vary=model.order=2,7,3", "--json"))[1] == "better"
    assert trained[6:] == [(7, 0)]


def test_a_model_that_rules_out_the_text_fails():
    flags = "--config.model.smoothing=mle", "--config.model.order=30"
    assert "probability zero" in counted(*flags, status=1).stdout


def test_twins_share_their_runs(trained):
    done = counted("--vary=model.order=2,2", "--json")
    assert verdicts(done) == ["baseline", "cannot tell"] and len(trained) == 2


def test_a_signal_at_the_end_of_a_run_still_stops_the_sweep(monkeypatch):
    def train(config, workdir):
        run = lm.train(config, workdir)
        signal.raise_signal(signal.SIGINT)
        return run

    monkeypatch.setattr(runner, "train", train)
    assert "Stopped" in counted("--vary=model.order=1,2", status=130).stderr
    assert {run.status for v in read_sweep("sweep").variants for run in v.runs} == {"waiting"}


def test_a_config_carries_its_variants_its_measure_and_candidates(folder, trained):
    (folder / "own.py").write_text(OWN_SWEEP)
    table = lm.sweep("own.py", "sweep", overrides={"data.train": "text.txt"})
    wide, narrow = table.variants
    assert [v.settings["model.order"] for v in table.variants] == ["3", "2"]
    assert trained == [(n, 1000) for n in (1, 3, 5, 1, 2)] + [(3, 0), (2, 0), (3, 1), (2, 1)]
    assert (narrow.verdict, wide.runs[0].curves) == ("worse", {"square by order": [[3, 9]]})
    assert [text.split(":")[0] for text in table.warnings if "edge" in text] == ["narrow"]

    (folder / "own.py").write_text(OWN_SWEEP.replace("[1, 2]", "[1, 2, 3, 4]"))
    wider = lm.sweep("own.py", "sweep", overrides={"data.train": "text.txt"})
    assert wider.variants[1].verdict == "cannot tell" and len(trained) == 13


def test_decoding_is_swept_without_training(folder):
    keys = {"data.train": "text.txt", "tokenizer.kind": "chars", "data.split": "lines"}
    lm.train(lm.load_config("text:ngram", keys), "ngram")
    keys = {"data.train": "text.txt", "data.valid": "text.txt", "decoding.max_tokens": 12}
    keys["trained"] = "ngram"
    with pytest.raises(UserError, match="temperature must be"):
        lm.sweep("classic_decoding", "bad", {"decoding.temperature": [1, -1]}, overrides=keys)
    with pytest.raises(UserError, match="no model at gram"):
        lm.sweep("classic_decoding", "bad", {"trained": ["ngram", "gram"]}, overrides=keys)
    table = lm.sweep("classic_decoding", "sweep", seeds=2, overrides=keys)
    figures = {variant.name: variant.figures for variant in table.variants}
    for name in ("distinct_bigrams", "nats_per_token"):
        assert figures["4 beams"][name] < figures["ancestral"][name]
    assert not (folder / "sweep" / "runs").exists()


@pytest.mark.parametrize("name", [name for name in builtin_configs() if "classic_" in name])
def test_each_variant_of_a_classic_experiment_loads(name):
    variants = list_variants(config_module(name).SWEEP.variants, {}, {}, 0)
    configs = [Recipe(name, {}, False).load(s) for variant in variants for s in variant.choices]
    assert len({config.to_json() for config in configs}) == len(configs) > 2


def network(workdir, *flags):
    keys = {"model__layers": 0, "train__steps": 60, "train__checkpoint_every": 10}
    return ["sweep", *train_flags(workdir, "text.txt", **keys), "--seeds=2", "--json", *flags]


def timeless(table):
    if isinstance(table, dict):
        return {key: timeless(value) for key, value in table.items() if key != "seconds"}
    return list(map(timeless, table)) if isinstance(table, list) else table


def test_a_sweep_that_is_killed_halfway_ends_with_the_same_table(folder):
    whole = call_lm(*network("whole", "--vary=seed=0,100"))
    assert verdicts(whole) == ["baseline", "cannot tell"]  # Identical, but for their seeds.
    assert (
        len({run["figures"]["bits_per_byte"] for v in variants_of(whole) for run in v["runs"]}) == 4
    )
    assert variants_of(whole)[0]["tokens"] == 60 * 4 * 16

    command = network("broken", "--vary=seed=0,100")
    with subprocess.Popen([*LM, *command], stderr=subprocess.DEVNULL) as process:
        while process.poll() is None and not any(folder.glob("broken/*/*/seed-100/checkpoints/20")):
            time.sleep(0.002)
        process.kill()
    assert process.returncode == -signal.SIGKILL and not read_sweep("broken").finished
    resumed = call_lm(*command)
    assert "seed=0, seed 0" not in resumed.stderr
    assert timeless(json.loads(resumed.stdout)) == timeless(json.loads(whole.stdout))


def test_a_diverged_run_is_listed_and_not_repeated():
    flags = "--config.optimizer.learning_rate=1e30", "--config.recovery.max_rollbacks=0"
    command = [*network("sweep", *flags), "--seeds=1"]
    [variant] = variants_of(call_lm(*command, status=3))
    assert (variant["verdict"], variant["runs"][0]["status"]) == ("failed", "diverged")
    assert "Training in" not in call_lm(*command, status=3).stderr


def test_a_masked_model_is_found_to_need_positions(folder):
    # Without positions, it cannot know which of several missing letters belongs in which gap.
    (folder / "book.txt").write_text("a b c d e f g h i j k l m n\n" * 400)
    keys = {"data.train": "book.txt", "tokenizer.kind": "words", "data.split": "lines"}
    keys |= {"model.width": 16, "model.layers": 1, "model.mixer.heads": 2, "data.shapes": 1}
    keys |= {"optimizer.name": "adam", "optimizer.learning_rate": 0.03, "train.steps": 30}
    keys |= {"train.batch_size": 16, "data.context": 16, "train.eval_batches": 1}
    table = lm.sweep("masked_lm", "sweep", {"model.positions": ["learned", "none"]}, overrides=keys)
    assert [variant.verdict for variant in table.variants] == ["baseline", "worse"]
