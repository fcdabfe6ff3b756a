import jax
import numpy as np
import pytest
from scipy import special

import lm
from lm.errors import UserError
from lm.experiment.run import read_data, resolve
from lm.models.likelihood import Predictions
from lm.saved.directory import RunDirectory
from lm.tasks import Distil
from lm.tasks.distil import WithLogits, divergence
from support import made_up_prose


class Table:
    """A task whose logits are its parameters, and whose carry counts the batches."""

    def guess(self, params, carry, batch, key):
        return Predictions(params["logits"], *batch), carry + 1

    def loss(self, params, carry, batch, key):
        predictions, carry = self.guess(params, carry, batch, key)
        return {"loss": predictions.cross_entropy()}, carry


STUDENT, TEACHER = np.random.default_rng(0).standard_normal((2, 4, 3), np.float32) * 2
BATCH = np.array([2, 0, -1, 1]), np.array([True, True, True, False])
PARAMS = {"logits": STUDENT, "teacher": {"logits": TEACHER}}


@pytest.mark.parametrize("stored", [False, True])
def test_the_loss_and_its_gradient_are_hintons(stored):
    task = Distil(Table(), None if stored else Table(), temperature=3.0, weight=0.7)
    batch = WithLogits(BATCH, TEACHER) if stored else BATCH

    def loss(params):
        metrics, carry = task.loss(params, (0, 10), batch, jax.random.key(0))
        return metrics["loss"].total, (metrics["loss"].weight, carry)

    (total, (rows, carry)), gradient = jax.jit(jax.value_and_grad(loss, has_aux=True))(PARAMS)
    p, q = special.softmax(TEACHER / 3, 1), special.softmax(STUDENT / 3, 1)
    truth, own = np.eye(3)[BATCH[0]], special.softmax(STUDENT, 1)
    # The third row has no label, and the fourth is padding.
    hard, soft = np.array([[0.3, 0.3, 0, 0], [0.7, 0.7, 1, 0]])[..., None]
    expected = -hard * truth * np.log(own) + soft * 9 * special.rel_entr(p, q)
    assert total == pytest.approx(expected.sum(), rel=1e-5)
    assert (rows, carry) == (3, (1, 10 if stored else 11))
    slope = hard * (own - truth) + soft * 3 * (q - p)
    np.testing.assert_allclose(gradient["logits"], slope, atol=1e-5)
    assert not gradient["teacher"]["logits"].any()


def test_validation_leaves_the_teacher_out():
    metrics, _ = jax.jit(lambda p: Distil(Table(), Table()).loss(p, (0, 0), BATCH, None))(PARAMS)
    expected = -special.log_softmax(STUDENT, 1)[[0, 1], [2, 0]].mean()
    assert metrics["loss"].value == pytest.approx(expected)


def test_a_teacher_may_be_certain_and_may_have_spare_outputs():
    teacher = np.array([[0, -np.inf, 5.0]])
    assert jax.jit(divergence)(teacher, np.zeros((1, 2)), 1.0) == pytest.approx(np.log(2))


@pytest.mark.parametrize("setting", [{"temperature": 0.0}, {"weight": 1.5}, {"weight": np.nan}])
def test_settings_out_of_range_are_refused(setting):
    with pytest.raises(UserError, match=f"distil.{next(iter(setting))}"):
        Distil(Table(), **setting)


def test_a_teacher_computes_in_the_precision_that_it_was_trained_in(tmp_path):
    (tmp_path / "prose.txt").write_text(made_up_prose(60))
    settings = {"data.train": tmp_path / "prose.txt", "data.context": 8, "train.steps": 1}
    settings |= {"model.width": 8, "model.layers": 0, "tokenizer.kind": "bytes"}
    lm.train(lm.load_config("text", settings | {"model.dtype": "bfloat16"}), tmp_path / "teacher")
    config = lm.load_config("text", settings | {"distil.teacher": str(tmp_path / "teacher")})
    plan = resolve(*read_data(config), RunDirectory(tmp_path / "student")).plan
    assert plan.task.task.teacher.model.dtype == "bfloat16"


def test_a_teacher_does_not_pass_on_the_labels_of_the_validation_rows(tmp_path):
    rows = (f"word{i} {['good', 'bad'][i % 2]},{i % 2}\n" for i in range(40))
    (tmp_path / "a.csv").write_text("text,label\n" + "".join(rows))
    data = {"data.train": tmp_path / "a.csv"}

    def soft_labels(refit):
        teacher = str(tmp_path / f"teacher-{refit}")
        lm.train(lm.load_config("classify", data | {"problem.refit": refit}), teacher)
        config = lm.load_config("classify:cbow", data | {"distil.teacher": teacher})
        batches = resolve(*read_data(config), RunDirectory(tmp_path / "student")).plan.batches
        return jax.tree.leaves(batches.collate(np.arange(4), 8))[-1]

    np.testing.assert_allclose(soft_labels(refit=True), soft_labels(refit=False), rtol=1e-4)
