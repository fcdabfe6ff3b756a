import jax
import numpy as np
import pytest
from scipy.special import logsumexp

from lm.data.batches.texts import pair_batches
from lm.models import Encoder, Headed, SentenceHead
from lm.tasks import InBatchNegatives
from lm.text import ByteTokenizer
from lm.training.sharding import MeshShape, by_rows, make_mesh

# Two share a question, and one's answer is another's question. Two more rows are padding.
PAIRS = [("ab", "cd"), ("ab", "ef"), ("gh", "ij"), ("ij", "k"), ("lmn", "o"), ("p", "qr")]
TOKENIZER = ByteTokenizer()


@pytest.fixture(scope="module")
def setting():
    body = Encoder(258, context=8, width=6, layers=0, positions="none", norm="none")
    table = np.random.default_rng(0).standard_normal((258, 6), "f")
    batch = pair_batches(PAIRS, TOKENIZER, 8, 8).batch(0, 0, np.arange(8))
    task = InBatchNegatives(Headed(body, SentenceHead(unit_length=True)), temperature=0.5)
    return task, table, batch


def by_loops(table):
    def vector(text):
        mean = table[TOKENIZER.framed(text)].mean(0)
        return mean / np.linalg.norm(mean)

    total = wrong = 0
    for pair in PAIRS:
        rivals = [pair] + [other for other in PAIRS if not set(other) & set(pair)]
        for side in (0, 1):
            logits = [vector(pair[side]) @ vector(rival[1 - side]) / 0.5 for rival in rivals]
            total, wrong = total + logsumexp(logits) - logits[0], wrong + (np.argmax(logits) > 0)
    return total, wrong


def test_the_negatives_are_the_whole_batch_on_four_devices(setting):
    task, table, batch = setting

    def loss(table, batch):
        metrics, _ = task.loss({"body": {"embedding": table}}, None, batch, None)
        return metrics["loss"].total, metrics

    mesh = make_mesh(MeshShape(data=4), 8)
    with jax.set_mesh(mesh):
        sharded = jax.device_put(batch, by_rows(mesh))
        gradient, metrics = jax.jit(jax.grad(loss, has_aux=True))(table, sharded)
    total, wrong = by_loops(table)
    np.testing.assert_allclose(metrics["loss"], (total, 12), rtol=1e-5)
    np.testing.assert_allclose(metrics["error"], (wrong, 12))
    step = 1e-5 * np.random.default_rng(1).standard_normal(table.shape)
    slope = (by_loops(table + step)[0] - by_loops(table - step)[0]) / 2
    assert np.sum(np.asarray(gradient) * step) == pytest.approx(slope, rel=1e-3)
