import pytest

import lm
from lm.errors import UserError
from lm.experiment.run import read_data, resolve
from lm.saved.directory import RunDirectory
from support import ROOT, call_lm, made_up_prose, train_flags

EXAMPLE = (ROOT / "examples/moving_average.py").read_text()
CONVOLUTIONS = """
import jax.numpy as jnp
from flax import linen as nn

class Centred(nn.Module):
    padding: str = "SAME"

    def init_state(self, batch, width, capacity, dtype):
        return jnp.zeros(())

    @nn.compact
    def __call__(self, x, state, ctx):
        return nn.Conv(x.shape[-1], (3,), padding=self.padding)(x), state

class Peeking(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.Conv(x.shape[-1], (3,), kernel_init=nn.initializers.zeros)(x)
"""


def test_a_mixer_that_sees_the_future_is_named_before_it_trains(tmp_path):
    old = 'name="value")(x)'
    assert old in EXAMPLE
    (tmp_path / "mine.py").write_text(EXAMPLE.replace(old, 'name="value")(x[:, ::-1])'))
    (tmp_path / "book.txt").write_text(made_up_prose(50))
    flags = train_flags(tmp_path / "run", tmp_path / "book.txt", tmp_path / "mine.py")
    assert "error: mine.py:MovingAverage sees the" in call_lm("train", *flags, status=2).stderr
    assert not (tmp_path / "run").exists()


@pytest.fixture
def plan(tmp_path):
    (tmp_path / "convolutions.py").write_text(CONVOLUTIONS)
    (tmp_path / "book.txt").write_text(made_up_prose(200))
    (tmp_path / "pairs.tsv").write_text("".join(f"a {n}\tb {n}\n" for n in range(40)))

    def plan(key, part, more=(), config="text", data="book.txt"):
        small = {"model.width": 8, "model.layers": 1, "data.context": 16, "train.batch_size": 4}
        own = {"data.train": str(tmp_path / data), key: f"{tmp_path}/convolutions.py:{part}"}
        loaded = lm.load_config(config, small | own | {"tokenizer.kind": "bytes"} | dict(more))
        return resolve(*read_data(loaded), RunDirectory(tmp_path / "run"))

    return plan


@pytest.mark.parametrize(
    "arguments",
    [
        ("model.mixer", "Centred"),
        ("model.mlp", "Peeking"),
        ("model.mlp", "Peeking", (), "translate", "pairs.tsv"),
    ],
    ids=["a mixer that breaks other laws too", "an MLP that starts at zero", "a translator"],
)
def test_causality_is_checked_first_and_on_the_whole_network(plan, arguments):
    with pytest.raises(UserError, match="sees the token that it is to predict"):
        plan(*arguments)


def test_another_law_is_refused_where_it_makes_a_score_wrong(plan, caplog):
    causal = {"model.mixer.padding": "CAUSAL", "data.split": "file"}
    with pytest.raises(UserError, match=r'validation loss would be wrong.*law "documents"'):
        plan("model.mixer", "Centred", causal | {"data.split": "lines"})
    with pytest.raises(UserError, match="would give wrong scores"):
        plan("model.mixer", "Centred", causal | {"data.carry": True})
    plan("model.mixer", "Centred", causal)
    assert "text that it generates may be wrong" in caplog.text
