"""A loss that a layer sows is trained on and logged, or refused. It is never dropped."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from layers.harness import assert_close, layout, random_params

from lm.data import TokenBatch
from lm.errors import UserError
from lm.layers import Block, Window
from lm.metrics import Mean
from lm.models import Decoder
from lm.tasks import Distil, NextToken, forward

POSITIONS = layout("aaab", "aa..")
# Of the 6 real tokens, the first of each row has no target, as a prompt has none.
BATCH = TokenBatch(np.ones((2, 4), int), np.array([[-1, 1, 2, 3]] * 2), POSITIONS)
KEY = jax.random.key(0)


class Penalised(nn.Module):
    """Adds nothing, and sows `gain ** 2` for each real token."""

    collection: str = "losses"

    @nn.compact
    def __call__(self, x, ctx):
        gain = self.param("gain", nn.initializers.ones, ())
        self.sow(self.collection, "penalty", Mean(jnp.sum(ctx.real * gain**2), ctx.real.sum()))
        return 0 * x


def decoder(**settings):
    return Decoder(5, 4, 4, 2, **{"mixer": Window(2), "mlp": Penalised()} | settings)


def with_gains(*gains):
    params = random_params(decoder(), BATCH.inputs, POSITIONS)
    for index, gain in enumerate(gains):
        params["stack"][f"layer_{index}"]["mlp"]["gain"] = np.float32(gain)
    return params


@pytest.mark.parametrize(("scan", "remat"), [(False, False), (False, True), (True, True)])
def test_it_is_added_in_training_and_only_logged_in_validation(scan, remat):
    task = NextToken(decoder(scan=scan, remat=remat))

    def objective(params, key):
        metrics = task.loss(params, None, BATCH, key)[0]
        return metrics["loss"].total / metrics["loss"].weight, metrics

    gradient, trained = jax.jit(jax.grad(objective, has_aux=True))(with_gains(2, 3), KEY)
    _, valid = jax.jit(objective)(with_gains(2, 3), None)
    assert trained["penalty"].value == valid["penalty"].value == pytest.approx(4 + 9)
    assert trained["loss"].value == pytest.approx(valid["loss"].value + 13)
    assert trained["loss"].weight == 4
    assert [gradient["stack"][f"layer_{i}"]["mlp"]["gain"] for i in (0, 1)] == [4, 6]


def test_a_task_may_collect_any_collection_itself_from_scanned_layers():
    model = decoder(mlp=Penalised("mine"), scan=True)
    inputs = BATCH.inputs, POSITIONS
    _, sown = jax.jit(lambda p: forward(model, p, KEY, *inputs, mutable="mine"))(with_gains(2, 3))
    layers = sown["mine"]["stack"].values()
    assert [layer["mlp"]["penalty"][0].value for layer in layers] == [4, 9]


def test_a_teachers_losses_are_not_the_students():
    task = Distil(NextToken(decoder()), NextToken(decoder()))
    params = with_gains(1, 1) | {"teacher": with_gains(2, 3)}
    assert jax.jit(task.loss)(params, (None, None), BATCH, KEY)[0]["penalty"].value == 2


@pytest.mark.parametrize(
    "run",
    [
        lambda p: NextToken(decoder(mlp=Penalised("aux"))).loss(p, None, BATCH, KEY),
        lambda p: forward(decoder(), p, KEY, BATCH.inputs, POSITIONS),
        lambda p: decoder().apply({"params": p}, BATCH.inputs, POSITIONS, train=True),
    ],
    ids=["another collection", "no wrapper", "plain apply"],
)
def test_what_would_be_lost_is_refused(run):
    with pytest.raises(UserError, match=r"mlp/penalty is sown into .* would be lost"):
        jax.eval_shape(run, with_gains())


class Parallel(Block):
    @nn.compact
    def __call__(self, x, state, ctx):
        shared = self.normalize(x, "norm")
        y, state = self.mixer(shared, state, ctx)
        return x + y + self.feed_forward(shared, ctx), state


@pytest.mark.parametrize("setting", ["remat", "scan"])
def test_a_block_of_ones_own_is_given_the_networks_parts(setting):
    model = decoder(mixer=Window(1), mlp=nn.Dense(4), block=Parallel(), **{setting: True})
    params = random_params(model, BATCH.inputs, POSITIONS)
    x = params["embedding"][1]
    for layer in params["stack"].values():
        shared = x / np.sqrt((x**2).mean() + 1e-5) * layer["norm"]["scale"]
        mixed, fed = (
            shared @ p["kernel"] + p["bias"] for p in (layer["mixer"]["hidden"], layer["mlp"])
        )
        x = x + np.tanh(mixed) + fed
    read = jax.jit(lambda p: forward(model, p, KEY, BATCH.inputs, POSITIONS, method="read"))
    assert_close(read(params).layers[-1][0, 0], x)
