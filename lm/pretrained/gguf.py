"""From one of our language models to a GGUF file, if llama.cpp has its architecture.

Each of those is a Hugging Face family with some settings built in, so the family's table finds
what is in the way, and names the tensors. The `gguf` package translates those names.
"""

import dataclasses
import itertools
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from lm import storage
from lm.config import build
from lm.errors import UserError, import_extra, require
from lm.layers import Attention, LocalAttention, YaRN
from lm.layers.weights import unpacked
from lm.pretrained.attention import FULL, LOCAL, local_mixer, rotary_in
from lm.pretrained.family import Config, Family, Pretrained, attention_in, head_width, inner_width
from lm.pretrained.gguf_tokenizers import Obstacle, tokenizer_fields
from lm.pretrained.reading import FAMILIES
from lm.pretrained.weights import named_weights
from lm.pretrained.writing import find_fit

Tensors = Iterator[tuple[str, np.ndarray]]

_NO_CAP = 1e6  # Its Gemma 2 always caps.
_DEEPEST_GEMMA = {"gemma2": 46, "gemma3": 62}  # At these depths it scales scores in another way.
_EXPERT = re.compile(r"(?<=experts\.)\d+\.")


class Target(NamedTuple):
    """One of llama.cpp's architectures."""

    name: str
    built_in: Callable[[Config], Config]  # The family's config -> the settings that it cannot vary.
    fields: Callable[[Config, Any], Config] = lambda config, network: {}  # Beside the usual ones.
    adjust: Callable[[str, np.ndarray, Config], np.ndarray] = lambda name, x, config: x


def write_gguf(model: Pretrained, output: storage.PathLike) -> None:
    """Writes float32 weights, which `llama-quantize` takes."""
    gguf = import_extra("gguf", "gguf")
    refusal = f"{model.name} cannot be written for llama.cpp"
    require(
        model.task == "next_token",
        f"{refusal}: lm writes only a decoder that predicts the next token, with no head. For "
        "transformers, give a folder as --output.",
    )
    families = [
        _restricted(FAMILIES[name], _TARGETS[name]) for name in _TARGETS if name in FAMILIES
    ]
    fit = find_fit(model, families, "llama.cpp")
    target, network, config = _TARGETS[fit.family.model_type], build(model.network), fit.config
    try:
        fields = _usual_fields(network) | tokenizer_fields(model.tokenizer)
    except Obstacle as error:
        raise UserError(
            f"{refusal}, which would cut text otherwise: {error}. A model that is trained here "
            "needs tokenizer.kind=bpe or bytes, with its case kept."
        ) from None
    [arch] = (arch for arch, name in gguf.MODEL_ARCH_NAMES.items() if name == target.name)
    names = gguf.get_tensor_name_map(arch, network.layers)
    writer = gguf.GGUFWriter(None, target.name, use_temp_file=True)
    writer.add_file_type(gguf.LlamaFileType.ALL_F32)
    writer.add_name(model.name.rstrip("/").rpartition("/")[2])
    for field, value in (fields | target.fields(config, network)).items():
        is_named = field == "rope_scaling_type"
        getattr(writer, f"add_{field}")(gguf.RopeScalingType(value) if is_named else value)

    # Its kernels are all `[out, in]`, and only a gate shares a tensor with queries head by head.
    heads = fit.family.heads if attention_in(network).gated else 1
    layout = dataclasses.replace(fit.family, transposed=True, heads=heads)
    with storage.output_file(output) as file:
        tensors = named_weights(unpacked(model.read_params()), layout, fit.architecture)
        for name, x in _completed(_with_experts_stacked(tensors), target, network):
            theirs = name.replace(".dt_bias", ".dt_proj.bias")
            theirs = names.get_name(theirs, try_suffixes=(".weight", ".bias"))
            writer.add_tensor(theirs, np.ascontiguousarray(target.adjust(name, x, config), "f4"))
        writer.fout, writer.state = [file], gguf.WriterState.EMPTY  # It would open a path itself.
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()


def _restricted(family: Family, target: Target) -> Family:
    def config(network: Any) -> Config:
        nearest = family.config(network)
        return nearest | target.built_in(nearest)

    # So that a window is named as what stands in the way.
    mixers = (Attention, LocalAttention) if family.model_type == "llama" else family.mixers
    return dataclasses.replace(family, config=config, mixers=mixers)


def _usual_fields(network: Any) -> Config:
    """The arguments of a `GGUFWriter`'s methods, by their names without `add_`."""
    fields = {
        "vocab_size": network.vocab_size,
        "context_length": network.context,
        "embedding_length": network.width,
        "block_count": network.layers,
        "feed_forward_length": inner_width(network) if network.mlp else 0,
        "layer_norm_eps" if network.norm == "layer" else "layer_norm_rms_eps": network.norm_epsilon,
    }
    if hasattr(network.mlp, "experts"):
        fields["expert_count"] = network.mlp.experts
        fields["expert_used_count"] = network.mlp.active
        fields["expert_feed_forward_length"] = inner_width(network)
    if network.positions == "none":
        return fields
    attention, rotary, width = attention_in(network), rotary_in(network), head_width(network)
    fields |= {
        "head_count": attention.heads,
        "head_count_kv": attention.kv_heads or attention.heads,
        "key_length": width,
        "value_length": width,
        "rope_dimension_count": int(width * rotary.fraction),
        "rope_freq_base": float(rotary.base),
    }
    if isinstance(rotary, YaRN):
        fields |= {
            "rope_scaling_type": "yarn",
            "rope_scaling_orig_ctx_len": rotary.original_context,
        }
    elif rotary.stretch > 1 and not rotary.original_context:
        fields["rope_scaling_type"] = "linear"
    if "rope_scaling_type" in fields:
        fields["rope_scaling_factor"] = float(rotary.stretch)
    return fields


def _with_experts_stacked(tensors: Iterable[tuple[str, np.ndarray]]) -> Tensors:
    for name, group in itertools.groupby(tensors, lambda tensor: _EXPERT.sub("", tensor[0])):
        parts = dict(group)
        in_order = [parts[key] for key in sorted(parts, key=lambda key: (len(key), key))]
        yield name, parts[name] if name in parts else np.stack(in_order)


def _completed(tensors: Tensors, target: Target, network: Any) -> Tensors:
    """With those that only llama.cpp stores."""
    for index, (name, x) in enumerate(tensors):
        yield name, x
        if index == 0 and network.tied and target.name in ("gptneox", "olmo2"):
            yield "lm_head.weight", x  # These two cannot tie it to the table, which comes first.
    rotary = rotary_in(network)
    if rotary.original_context and rotary.stretch > 1 and not isinstance(rotary, YaRN):
        plain, width = rotary.replace(stretch=1.0), head_width(network)
        yield "rope_freqs.weight", plain.frequencies(width) / rotary.frequencies(width)


def _scaling(c: Config, *more: str) -> Config:
    """Linear scaling, YaRN with the paper's settings, or one of `more`."""
    scaling = c["rope_scaling"] or {}
    if scaling.get("rope_type") == "yarn":
        kept = ("rope_type", "factor", "original_max_position_embeddings")
        return {"rope_scaling": {key: scaling[key] for key in kept}}
    return {} if scaling.get("rope_type") in ("linear", *more) else {"rope_scaling": None}


def _gelu(c: Config, setting: str) -> Config:
    """It has only the approximation by tanh, and uses that for the exact one too."""
    return {} if c[setting] == "gelu" else {setting: "gelu_new"}


def _llama(c: Config) -> Config:
    return _scaling(c, "llama3") | {"hidden_act": "silu"}


def _in_pairs(name: str, x: np.ndarray, c: Config) -> np.ndarray:
    """Its Llama turns each channel with its neighbour, and not with the one half a head away."""
    if ".q_proj." not in name and ".k_proj." not in name:
        return x
    return x.reshape(-1, 2, c["head_dim"] // 2, *x.shape[1:]).swapaxes(1, 2).reshape(x.shape)


def _qwen(c: Config) -> Config:
    plain = {"use_sliding_window": False, "layer_types": [], "attention_bias": False}
    return _scaling(c) | plain | {"hidden_act": "silu"}


def _with_narrow_heads(c: Config) -> Config:
    return _qwen(c) | {"head_dim": c["hidden_size"] // c["num_attention_heads"]}


def _period(c: Config) -> int:
    """Of the layers that see the whole text, which must come at even steps."""
    return [*c["layer_types"], FULL].index(FULL) + 1


def _periodic(c: Config, other: str) -> Config:
    numbers = range(1, c["num_hidden_layers"] + 1)
    return {"layer_types": [other if number % _period(c) else FULL for number in numbers]}


def _gemma(c: Config) -> Config:
    fixed = {"hidden_activation": "gelu_pytorch_tanh", "attention_bias": False}
    return _scaling(c) | _periodic(c, LOCAL) | fixed


def _gemma2_fields(c: Config, network: Any) -> Config:
    return {
        "sliding_window": c["sliding_window"],  # With no local layer, it is the context.
        "sliding_window_pattern": max(_period(c), 2),
        "attn_logit_softcapping": c["attn_logit_softcapping"] or _NO_CAP,
        "final_logit_softcapping": c["final_logit_softcapping"] or _NO_CAP,
    }


def _gemma3_fields(c: Config, network: Any) -> Config:
    return {
        "sliding_window": c["sliding_window"] if local_mixer(network) else 0,
        "sliding_window_pattern": _period(c),
        "rope_freq_base_swa": float(c["rope_local_base_freq"]),
        "final_logit_softcapping": c["final_logit_softcapping"] or 0.0,
    }


def _gemma_tensor(name: str, x: np.ndarray, c: Config) -> np.ndarray:
    """Its norms have no offset. The queries make up for the scale that it gives the scores."""
    kind = c["model_type"].removesuffix("_text")
    x = x + 1 if name.endswith("norm.weight") else x
    if (".q_proj." if kind == "gemma2" else ".q_norm.") not in name:
        return x
    is_deepest = c["num_hidden_layers"] == _DEEPEST_GEMMA[kind]
    assumed = c["hidden_size"] // c["num_attention_heads"] if is_deepest else c["head_dim"]
    return np.asarray(x * (assumed / c["query_pre_attn_scalar"]) ** 0.5)


def _state_fields(*sizes: int) -> Config:
    names = ("conv_kernel", "state_size", "group_count", "time_step_rank", "inner_size")
    return {f"ssm_{name}": size for name, size in zip(names, sizes, strict=True)}


def _mamba_fields(c: Config, network: Any) -> Config:
    sizes = (c[key] for key in ("conv_kernel", "state_size", "n_groups", "num_heads"))
    more = {"head_count": c["num_heads"], "context_length": 2**20}  # Its state has a fixed size.
    return _state_fields(*sizes, c["expand"] * c["hidden_size"]) | more


def _mamba_tensor(name: str, x: np.ndarray, c: Config) -> np.ndarray:
    x = -np.exp(x) if name.endswith(".A_log") else x
    if name.endswith(("conv1d.weight", ".A_log", ".D")):
        return x.reshape(len(x), -1)
    return x.reshape(c["n_groups"], -1) if name.endswith("mixer.norm.weight") else x


def _delta(c: Config) -> Config:
    """Its states are square, and it scales keys to unit length with the norms' epsilon."""
    fixed = {"linear_key_head_dim": c.get("linear_value_head_dim"), "rms_norm_eps": 1e-6}
    return _qwen(c) | _periodic(c, "linear_attention") | fixed


def _delta_fields(c: Config, network: Any) -> Config:
    keys = ("conv_kernel_dim", "key_head_dim", "num_key_heads", "num_value_heads")
    kernel, width, groups, heads = (c.get(f"linear_{key}") or 1 for key in keys)
    pairs = int(c["head_dim"] * c["partial_rotary_factor"]) // 2
    # A position has three parts, for images, which take turns. In text they are equal.
    sections = [(pairs + 2) // 3, (pairs + 1) // 3, pairs // 3, 0]
    more = {"full_attention_interval": _period(c), "rope_dimension_sections": sections}
    return _state_fields(kernel, width, groups, heads, heads * width) | more


def _delta_tensor(name: str, x: np.ndarray, c: Config) -> np.ndarray:
    """The value heads that share a key head are neighbours here, and take turns there."""
    part = name.partition(".linear_attn.")[2].removesuffix(".weight")
    if part in ("", "norm"):
        return x + 1 if name.endswith("norm.weight") and not part else x
    x = -np.exp(x) if part == "A_log" else x.reshape(len(x), -1) if part == "conv1d" else x
    axis, heads = int(part == "out_proj"), c["linear_num_value_heads"]
    size = min(x.shape[axis], heads * c["linear_value_head_dim"])  # Queries and keys come first.
    order = np.arange(x.shape[axis])
    by_key = order[-size:].reshape(c["linear_num_key_heads"], -1, size // heads)
    return x.take(np.append(order[:-size], by_key.swapaxes(0, 1)), axis)


_TARGETS = {  # By `model_type`.
    "gpt2": Target(
        "gpt2", lambda c: _gelu(c, "activation_function") | {"scale_attn_weights": True}
    ),
    "llama": Target("llama", _llama, adjust=_in_pairs),
    "qwen2": Target("qwen2", _with_narrow_heads),
    "qwen3": Target("qwen3", _qwen),
    "olmo2": Target("olmo2", _with_narrow_heads),
    "gemma2": Target(
        "gemma2", lambda c: _gemma(c) | {"tie_word_embeddings": True}, _gemma2_fields, _gemma_tensor
    ),
    "gemma3_text": Target("gemma3", _gemma, _gemma3_fields, _gemma_tensor),
    "gpt_neox": Target(
        "gptneox",
        lambda c: _scaling(c) | _gelu(c, "hidden_act") | {"attention_bias": True},
        lambda c, network: {"parallel_residual": c["use_parallel_residual"]},
    ),
    "mixtral": Target("llama", lambda c: _llama(c) | {"sliding_window": None}, adjust=_in_pairs),
    "qwen3_moe": Target("qwen3moe", lambda c: _qwen(c) | {"norm_topk_prob": True}),
    "mamba2": Target(
        "mamba2", lambda c: {"use_bias": False, "use_conv_bias": True}, _mamba_fields, _mamba_tensor
    ),
    "qwen3_5_text": Target("qwen35", _delta, _delta_fields, _delta_tensor),
}
