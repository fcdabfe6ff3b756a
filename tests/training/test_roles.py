"""One rule says what a parameter is for, and a stack of experts is treated as its matrices are."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from jax.sharding import PartitionSpec

import lm
from lm import layers, models, tasks
from lm.data import TokenBatch
from lm.experiment.assembly import stepper_for
from lm.layers import Role, parameter
from lm.layers.weights import Weight, takes_weights, unpacked
from lm.models.quantization import quantized
from lm.roles import declarations, role_of
from lm.training import make_optimizer
from lm.training.trees import named

IDS = jax.ShapeDtypeStruct((4, 4), np.int32)
MLP = "stack/layer_0/mlp/"


class Experts(nn.Module):
    @nn.compact
    def __call__(self, x):
        init, width = nn.initializers.normal(0.1), x.shape[-1]
        router = parameter(self, "kernel", init, (width, 2), Role.TABLE)  # Against its name.
        up = self.param("up", init, (2, width, 32))  # By its shape.
        down = parameter(self, "down", init, (2, 32, width), Role.OUTPUT)
        return jnp.einsum("bte,btd,edf,efo->bto", nn.softmax(x @ router), x, up, down)


TASK = tasks.NextToken(models.Decoder(16, 4, 16, 1, mlp=Experts()))


def stepper(settings=(), recorded=None):
    usual = {"train.batch_size": 4, "mesh.fsdp": 2, "mesh.tensor": 2, "optimizer.name": "muon"}
    config = lm.load_config("text", usual | dict(settings))
    return stepper_for(config, TASK, TokenBatch(IDS, IDS, IDS), 1, recorded=recorded)


def moments(stepper, name):
    """Muon keeps one for a parameter, and AdamW two."""
    return [x for key, x in named(stepper.abstract_state.optimizer).items() if key.endswith(name)]


def test_a_stack_is_sharded_and_given_to_muon_and_a_declaration_beats_a_name():
    ours = stepper()
    params = named(ours.abstract_state.params)
    for name, axes in {"up": ("fsdp", "tensor"), "down": ("tensor", "fsdp")}.items():
        (moment,) = moments(ours, MLP + name)
        assert params[MLP + name].sharding.spec == PartitionSpec(None, *axes)
        assert moment.sharding == params[MLP + name].sharding
    assert len(moments(ours, MLP + "kernel")) == 2


def test_a_run_keeps_the_roles_that_it_began_with():
    first, released = stepper(), stepper(recorded={})
    assert [len(moments(released, MLP + name)) for name in ("up", "down", "kernel")] == [2, 2, 1]
    assert stepper(recorded=first.roles).abstract_state == first.abstract_state
    assert MLP + "up" not in stepper({"lora.rank": 2}, recorded={}).task.targets


def test_muon_updates_each_expert_as_it_would_a_matrix():
    stack = np.random.default_rng(0).standard_normal((2, 4, 6), np.float32)
    grads = {"stack": stack, "a": {"kernel": stack[0]}, "b": {"kernel": stack[1]}}
    rule = make_optimizer(1, "muon").rule
    updates, _ = jax.jit(rule.update)(grads, rule.init(grads), grads)
    apart = [updates[name]["kernel"] for name in "ab"]
    np.testing.assert_allclose(updates["stack"], apart, atol=1e-5)


def test_lora_adapts_each_expert():
    adapted = stepper({"lora.rank": 2, "lora.targets": "mlp"})
    assert adapted.task.targets == {MLP + "up", MLP + "down"}
    shapes = adapted.abstract_state.params
    assert named(shapes)[f"lora/{MLP}up/down"].shape == (2, 16, 2)
    rng = np.random.default_rng(0)
    params = jax.tree.map(lambda x: 0.1 * rng.standard_normal(x.shape, np.float32), shapes)
    summed = jax.tree.map(np.copy, {name: x for name, x in params.items() if name != "lora"})
    for name, factors in params["lora"]["stack"]["layer_0"]["mlp"].items():
        for expert, matrix in enumerate(summed["stack"]["layer_0"]["mlp"][name]):
            matrix += adapted.task.scale * factors["down"][expert] @ factors["up"][expert]
    batch = TokenBatch(*rng.integers(16, size=(2, 1, 4)), np.arange(4)[None])
    found, expected = (
        jax.jit(task.loss)(p, None, batch, None)[0]["loss"].value
        for task, p in ((adapted.task, params), (TASK, summed))
    )
    assert found == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("bits", [8, 4])
def test_each_expert_is_quantized_as_a_matrix_is(bits):
    stack = np.random.default_rng(0).standard_normal((2, 16, 32), np.float32)
    params = {"up": stack, "one": {"kernel": stack[1]}, "router": {"kernel": stack[0]}}
    small = quantized(params, bits, {"router/kernel": Role.TABLE})
    assert isinstance(small["up"], Weight) and not isinstance(small["router"]["kernel"], Weight)
    whole = jax.jit(unpacked)(small)
    np.testing.assert_allclose(whole["up"][1], whole["one"]["kernel"], atol=1e-6)
    np.testing.assert_allclose(whole["up"], stack, atol=4 / 2**bits)


def test_the_built_in_layers_declare_what_their_names_imply():
    """So an imported model, which has no record of its roles, is treated as a trained one is."""
    mixers = {"a": layers.Attention(bias=True), "b": layers.LSTM(8), "c": layers.Convolution()}
    network = models.Decoder(9, 4, 16, 3, mixers, "a,b,c", positions="shaw", tied=False)
    with declarations() as declared:
        shapes = named(jax.eval_shape(network.init, jax.random.key(0), IDS, IDS)["params"])
    assert declared == {name: role_of(name, x.shape) for name, x in shapes.items()}


def test_every_built_in_layer_takes_a_weight_and_a_subclass_does_not():
    parts = [getattr(package, name) for package in (layers, models) for name in package.__all__]
    kinds = [
        x for x in parts if isinstance(x, type) and issubclass(x, nn.Module | layers.Positions)
    ]
    assert [kind for kind in kinds if not takes_weights([kind])] == []
    assert not takes_weights([type("Mine", (layers.Attention,), {"__module__": "lm.layers"})])


def test_finding_the_roles_costs_no_second_trace():
    traces = []

    class Counted(tasks.NextToken):
        def init(self, key, batch):
            traces.append(key)
            return super().init(key, batch)

    config = lm.load_config("text", {"train.batch_size": 4, "lora.rank": 1})
    stepper_for(config, Counted(TASK.model), TokenBatch(IDS, IDS, IDS), 1)
    assert len(traces) == 1
