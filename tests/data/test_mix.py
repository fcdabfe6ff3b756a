"""Mixtures of corpora: their shares, their batches, and a run on one."""

import json
import random
from fractions import Fraction

import numpy as np
import pytest

from lm.data import Corpus, tokenize_corpus
from lm.data.batches.mixed import MixedWindows
from lm.data.mix import Mix
from lm.errors import UserError
from lm.storage import read_rows
from lm.text import ByteTokenizer
from support import call_lm, made_up_prose, run_lm, train_flags

TOKENIZER = ByteTokenizer()


def test_a_path_may_hold_commas_and_equals_signs():
    mix = Mix.parse("label=pos/a,b.txt=0.7, hf:org/set:en@train=3e-1", "10=1:0")
    assert mix.sources == ("label=pos/a,b.txt", "hf:org/set:en@train")
    assert mix.phases == ((0, (Fraction(7, 10), Fraction(3, 10))), (10, (1, 0)))
    assert Mix.parse("a/x.txt=1,b/x.txt=1").names == ["a/x.txt", "b/x.txt"]
    assert Mix.parse("a/x.txt=1,b/y.jsonl.gz=1", "2:1").names == ["x", "y"]


@pytest.mark.parametrize(
    ("mix", "weights", "message"),
    [
        ("a.txt,b.txt", "", "PATH=WEIGHT"),
        ("a.txt=1,b.txt", "", "PATH=WEIGHT"),
        ("a.txt=nan", "", "PATH=WEIGHT"),
        ("a=1,a=2", "", "twice"),
        ("a=1,b=-1", "", "0 or more"),
        ("a=0,b=0", "", "not all 0"),
        ("a=1.2.3", "", "must be numbers"),
        ("a=1,b=1", "1:2:3", "each of the 2 sources"),
        ("a=1,b=1", "9=1:2,5=2:1", "must rise"),
    ],
)
def test_a_malformed_mixture_is_refused(mix, weights, message):
    with pytest.raises(UserError, match=message):
        Mix.parse(mix, weights)


def test_each_row_has_one_source_and_each_block_has_the_exact_shares():
    rng = random.Random(0)
    for _ in range(50):
        weights = [rng.randrange(6) for _ in range(rng.randrange(5))] + [rng.randrange(1, 6)]
        rng.shuffle(weights)
        mix = Mix.parse(",".join(f"s{n}={w / 10}" for n, w in enumerate(weights)))
        block, far = sum(weights), rng.choice([0, 10**11])
        counts = mix.drawn(far + np.arange(5 * block), batch_size=7)
        steps = np.diff(counts)
        assert (steps.sum(0) == 1).all() and (steps >= 0).all()
        assert (counts[:, block:] - counts[:, :-block] == np.array(weights)[:, None]).all()


def windows(mix, carry=False, context=8):
    """Each source is a run of different characters, so a token tells its source and its place."""
    texts = ("".join(map(chr, range(*span))) for span in ((33, 81), (81, 113)))
    stores = [tokenize_corpus(Corpus.from_text(text), TOKENIZER) for text in texts]
    return MixedWindows(mix, stores, TOKENIZER.bos_id, 4, context, carry, 0, 2), stores


def test_batches_follow_the_weights_and_read_each_source_once_in_an_epoch():
    mixed, stores = windows(Mix.parse("a=3,b=1", "4=0:1"))
    batches = [mixed.batch(cursor, 0, np.arange(4)) for cursor in range(6)]
    is_first = np.stack([np.isin(batch.targets, stores[0].read(0, 99)) for batch in batches])
    assert is_first.sum((1, 2)).tolist() == [24] * 4 + [0] * 2
    targets = np.stack([batch.targets for batch in batches])
    assert sorted(targets[is_first][:48]) == stores[0].read(0, 99).tolist()
    assert sorted(targets[~is_first][:32]) == stores[1].read(0, 99).tolist()
    assert mixed.figures(6) == {"epochs/a": 2.0, "epochs/b": 3.0}
    np.testing.assert_array_equal(
        mixed.batch(3, 0, np.array([1, 3])), np.array(batches[3])[:, 1::2]
    )
    assert (mixed.batch(3, 1, np.arange(4)).targets != batches[3].targets).any()


def test_a_row_that_carries_its_state_stays_in_its_source_until_it_begins_anew():
    mixed, _ = windows(Mix.parse("a=1,b=1"), carry=True, context=4)
    first, second, third = (mixed.batch(cursor, 0, np.arange(4)) for cursor in range(3))
    goes_on = second.positions[:, 0] > 0  # Unless the source itself begins again there.
    assert goes_on.any() and (second.inputs[:, 0] == first.targets[:, -1])[goes_on].all()
    assert (third.positions[:, 0] == 0).all() and (third.inputs[:, 0] == TOKENIZER.bos_id).all()
    assert mixed.figures(3) == {"epochs/a": 24 / 48, "epochs/b": 24 / 32}


@pytest.fixture
def flags(tmp_path):
    (tmp_path / "prose.txt").write_text(made_up_prose(200))
    (tmp_path / "digits.txt").write_text("".join(random.Random(0).choices("0123456789 ", k=2000)))
    mix = f"{tmp_path}/prose.txt=1,{tmp_path}/digits.txt=0"
    return lambda name, **more: train_flags(tmp_path / name, "", **({"data__mix": mix} | more))


def test_a_run_logs_each_source_and_will_not_go_on_with_other_weights(tmp_path, flags):
    call_lm("train", *flags("run", data__weights="18=1:1"))
    last = read_rows(tmp_path / "run/metrics.jsonl")[-1]
    losses = last["valid_loss/prose"], last["valid_loss/digits"]
    assert losses[0] < losses[1] and last["valid_loss"] == pytest.approx(np.mean(losses))
    assert last["epochs/digits"] == pytest.approx(2 * 2 * 16 / 1800)
    assert (
        "and its weights"
        in call_lm(
            "train",
            *flags("run", data__mix=f"{tmp_path}/prose.txt=1,{tmp_path}/digits.txt=1"),
            status=2,
        ).stderr
    )
    assert "in place of" in call_lm("train", *flags("b", data__train="x"), status=2).stderr
    call_lm("report", tmp_path / "run", f"--output={tmp_path}/page.html")


def test_a_sweep_varies_the_weights_on_one_validation_set(tmp_path, flags):
    done = call_lm("sweep", *flags("sweep"), "--vary=data.weights=1:0,1:1", "--seeds=1", "--json")
    print(done.stdout)
    one, both = (row["mean"] for row in json.loads(done.stdout)["variants"])
    assert both < one


@pytest.mark.parametrize("command", ["train --dry_run", "launch slurm --print"])
def test_bad_weights_are_refused_before_a_job_waits(flags, command):
    call = run_lm if "dry_run" in command else call_lm  # Its devices need a new process.
    done = call(*command.split(), *flags("run", data__weights="1:2:3"), status=2)
    assert "each of the 2 sources" in done.stderr
