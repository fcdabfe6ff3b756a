"""What Mixtral and Qwen3-MoE need beyond `test_families.py`."""

import jax
import numpy as np
import pytest
from tiny_models import weights, write_model

from lm.errors import UserError
from lm.saved.loading import open_stored


def test_experts_that_are_saved_in_two_stacks_are_the_same_model(tmp_path):
    tensors = weights("mixtral")
    for layer in ("model.layers.0", "model.layers.1"):
        own = f"{layer}.block_sparse_moe"
        gate, down, up = (
            np.stack([tensors.pop(f"{own}.experts.{e}.w{n}.weight") for e in range(3)])
            for n in (1, 2, 3)
        )
        tensors[f"{layer}.mlp.experts.gate_up_proj"] = np.concatenate([gate, up], 1)
        tensors[f"{layer}.mlp.experts.down_proj"] = down
        tensors[f"{layer}.mlp.gate.weight"] = tensors.pop(f"{own}.gate.weight")
    fused = open_stored(write_model(tmp_path / "fused", "mixtral", tensors)).params
    usual = open_stored(write_model(tmp_path / "usual", "mixtral")).params
    jax.tree.map(lambda a, b: np.testing.assert_array_equal(a[1:3], b[()][1:3]), fused, usual)


@pytest.mark.parametrize(
    ("name", "changes", "cause"),
    [
        ("qwen3_moe", {"mlp_only_layers": [0]}, "mlp_only_layers"),
        ("qwen3_moe", {"decoder_sparse_step": 2}, "decoder_sparse_step"),
        ("mixtral", {"num_experts_per_tok": 4}, "num_experts_per_tok is 4, of 3 experts"),
        ("mixtral", {"num_local_experts": 10**9}, "of 1,000,000,000 experts"),
        ("mixtral", {"num_local_experts": 4}, r"Missing: \S+experts\.3\.w1"),
    ],
)
def test_what_does_not_fit_is_refused_by_name(name, changes, cause, tmp_path):
    with pytest.raises(UserError, match=cause):
        _ = open_stored(write_model(tmp_path, name, **changes)).params
