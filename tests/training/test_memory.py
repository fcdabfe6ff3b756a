"""The estimate of an accelerator's memory, against closed forms."""

import pytest

import lm
from lm.errors import UserError

ROWS, LENGTH, WIDTH, HEADS = 256, 1024, 128, 2
VECTORS = ROWS * LENGTH * WIDTH  # The `s b h` of Korthikanti et al. (2022), section 4.


def plan(target="v5p-8", layers=1, **settings):
    """Of GPT-2's block, with so few weights that only activations count."""
    sizes = {"model.layers": layers, "model.width": WIDTH, "model.mixer.heads": HEADS}
    sizes |= {"train.batch_size": ROWS, "train.microbatches": 1, "tokenizer.vocab_size": 300}
    settings = {key.replace("__", "."): value for key, value in settings.items()}
    return lm.dry_run(lm.load_config("gpt2_124m", sizes | settings), target)


# With no dropout, their block keeps 32 bytes for each of `s b h`, of which 24 are split by tensor
# parallelism. Attention that is not fused adds its weights, here in float32 and in bfloat16.
@pytest.mark.parametrize(
    ("target", "settings", "per_block"),
    [
        ("H100", {}, 32 * VECTORS),
        ("v5e-4", {}, 32 * VECTORS / 4),
        ("4xH100", {"mesh__fsdp": 2, "mesh__tensor": 2}, (8 + 24 / 2) * VECTORS / 2),
        ("H100", {"train__microbatches": 4}, 32 * VECTORS / 4),
        ("H100", {"model__remat": True}, 2 * VECTORS),
        ("H100", {"model__mixer__kernel": "plain"}, 32 * VECTORS + 6 * HEADS * ROWS * LENGTH**2),
    ],
)
def test_a_block_keeps_the_activations_of_the_closed_form(target, settings, per_block):
    fewer, more = (plan(target, layers, **settings).scratch_bytes_per_device for layers in (2, 3))
    assert more - fewer == pytest.approx(per_block, rel=0.08)


def test_weights_take_16_bytes_each_and_fsdp_splits_them():
    few_tokens = {"train__batch_size": 4, "data__context": 8, "model__width": 4096}
    found = plan("4xH100", layers=2, mesh__fsdp=4, **few_tokens)
    share = found.parameters / 4
    assert found.state_bytes_per_device == pytest.approx(12 * share, rel=0.01)
    # The gradient as its bfloat16 products leave it, the weights in bfloat16, and one gathered.
    assert 2 * share <= found.scratch_bytes_per_device <= 4 * share + 2 * 4 * 4096**2


def test_the_state_is_what_a_compiler_finds():
    config = lm.load_config("text:lstm", {"mesh.fsdp": 2, "optimizer.name": "adamw"})
    config.model.dtype = "float32"
    compiled, estimated = lm.dry_run(config), lm.dry_run(config, "4xH100")
    assert estimated.arrays == compiled.arrays
    assert estimated.state_bytes_per_device == pytest.approx(compiled.state_bytes_per_device, 1e-3)


@pytest.mark.parametrize("cards", [1, 8])
def test_gpt2_fits_h100s_as_shipped(cards):
    found = lm.dry_run(lm.load_config("gpt2_124m"), f"{cards}xH100")
    activations, logits = 12 * 32 * 64 * 1024 * 768 / cards, 2 * 4 * 2**29
    assert activations < found.scratch_bytes_per_device < 1.2 * activations + logits
    assert found.bytes_per_device < found.usable_bytes_per_device


def test_llama_fits_a_slice_and_its_state_alone_overflows_a_card():
    assert lm.dry_run(lm.load_config("llama_7b"), "v5e-64").parameters == 6_738_415_616
    with pytest.raises(UserError, match=r"80\.9 GB are weights.* You can take more devices"):
        lm.dry_run(lm.load_config("llama_7b"), "H100")
