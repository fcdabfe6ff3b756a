"""Writes `references.json` with `transformers`: PYTHONPATH=scripts python THIS_FILE [NAME ...]

Given names, it keeps what the file has for the other models.
"""

import json
import sys
import tempfile
from pathlib import Path

import safetensors.numpy
import transformers
from check_pretrained import their_model, their_outputs
from tiny_models import IDS, REFERENCES, TARGET, VOCAB_SIZE, references, sample, weight

GPT2 = {"n_embd": 8, "n_layer": 1, "n_head": 2, "n_positions": 40}
SIZES = {
    "hidden_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "intermediate_size": 12,
}
SIZES |= {"max_position_embeddings": 40}
LLAMA = SIZES | {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8}
# Of its four frequencies one is spared, one is blended and two are stretched.
LLAMA3 = {"rope_type": "llama3", "rope_theta": 100.0, "factor": 8.0, "low_freq_factor": 1.0}
LLAMA3 |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 32}
LINEAR = {"rope_type": "linear", "rope_theta": 500.0, "factor": 3.0}
BIASED = {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}
LABELS = {"id2label": {0: "O", 1: "B-PER", 2: "I-PER"}}
LABELS["label2id"] = {label: id for id, label in LABELS["id2label"].items()}
YARN = {"rope_type": "yarn", "rope_theta": 50.0, "factor": 4.0, "beta_fast": 2.0, "beta_slow": 0.25}
YARN |= {"original_max_position_embeddings": 20}
WINDOW = LLAMA | {"num_hidden_layers": 2, "sliding_window": 5}
QWEN = WINDOW | {"use_sliding_window": True, "max_window_layers": 1, "rms_norm_eps": 0.01}
EXPERTS = {"num_experts": 11, "num_experts_per_tok": 3, "moe_intermediate_size": 4}
GEMMA = WINDOW | {"query_pre_attn_scalar": 3, "rms_norm_eps": 0.01}
GEMMA3 = {"layer_types": ["sliding_attention", "full_attention"], "final_logit_softcapping": 4.0}
GEMMA3["rope_parameters"] = {
    "full_attention": LINEAR,
    "sliding_attention": {"rope_type": "default", "rope_theta": 20.0},
}
MAMBA = {"hidden_size": 8, "num_hidden_layers": 1, "num_heads": 4, "head_dim": 4, "n_groups": 2}
MAMBA |= {"state_size": 3, "chunk_size": 8, "use_bias": True, "layer_norm_epsilon": 0.01}
DELTA = LLAMA | {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
DELTA |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_conv_kernel_dim": 3}
DELTA |= {"linear_key_head_dim": 5, "linear_value_head_dim": 3, "rms_norm_eps": 0.01}
DELTA |= {"partial_rotary_factor": 0.5}
NEOX = SIZES | {"hidden_size": 16, "rotary_pct": 0.5, "rotary_emb_base": 100.0}
MODERNBERT = SIZES | {"num_hidden_layers": 2, "local_attention": 6, "local_rope_theta": 20.0}
MODERNBERT |= {"pad_token_id": 1, "cls_token_id": 0, "sep_token_id": 2, "norm_eps": 0.01}
ALL_BIASES = dict.fromkeys(("norm_bias", "mlp_bias", "attention_bias", "classifier_bias"), True)
DISTILBERT = {
    "dim": 8,
    "n_layers": 1,
    "n_heads": 2,
    "hidden_dim": 12,
    "max_position_embeddings": 40,
}
T5 = {
    "d_model": 8,
    "d_kv": 6,
    "d_ff": 12,
    "num_layers": 1,
    "num_heads": 2,
    "decoder_start_token_id": 1,
}
T5 |= {"relative_attention_num_buckets": 8, "relative_attention_max_distance": 12}
FLAN = T5 | {
    "feed_forward_proj": "gated-gelu",
    "tie_word_embeddings": False,
    "num_decoder_layers": 2,
}
BART = {"d_model": 8, "encoder_layers": 1, "decoder_layers": 1, "max_position_embeddings": 40}
BART |= {"encoder_attention_heads": 2, "decoder_attention_heads": 2}
BART |= {"encoder_ffn_dim": 12, "decoder_ffn_dim": 12}

MODELS = {
    "gpt2": ("GPT2LMHeadModel", GPT2 | {"n_layer": 2}),
    "gpt2_untied": (
        "GPT2LMHeadModel",
        GPT2 | {"tie_word_embeddings": False, "n_inner": 10, "scale_attn_weights": False},
    ),
    "llama": ("LlamaForCausalLM", LLAMA | {"rope_parameters": LLAMA3}),
    "llama_tied": ("LlamaForCausalLM", LLAMA | BIASED | {"rope_parameters": LINEAR}),
    "mistral": ("MistralForCausalLM", LLAMA | {"sliding_window": None}),
    "mistral_window": ("MistralForCausalLM", WINDOW),
    "qwen2": ("Qwen2ForCausalLM", QWEN | {"rope_parameters": YARN}),
    "qwen3": ("Qwen3ForCausalLM", LLAMA | {"tie_word_embeddings": True, "rms_norm_eps": 0.01}),
    "mixtral": ("MixtralForCausalLM", WINDOW | {"num_local_experts": 3}),
    "qwen3_moe": ("Qwen3MoeForCausalLM", LLAMA | EXPERTS),
    "olmo2": ("Olmo2ForCausalLM", LLAMA | {"rms_norm_eps": 0.01}),
    "gemma2": (
        "Gemma2ForCausalLM",
        GEMMA | {"attn_logit_softcapping": 1.5, "final_logit_softcapping": 2.0},
    ),
    "gemma3": ("Gemma3ForCausalLM", GEMMA | GEMMA3),
    "mamba2": ("Mamba2ForCausalLM", MAMBA),
    "qwen3_5": ("Qwen3_5ForCausalLM", DELTA),
    "neox": ("GPTNeoXForCausalLM", NEOX),
    "modernbert_masked": ("ModernBertForMaskedLM", MODERNBERT),
    "modernbert_classifier": (
        "ModernBertForSequenceClassification",
        MODERNBERT | LABELS | ALL_BIASES | {"classifier_pooling": "mean"},
    ),
    "modernbert_tagger": (
        "ModernBertForTokenClassification",
        MODERNBERT | LABELS | {"num_hidden_layers": 1, "local_attention": 128},
    ),
    "bert": ("BertModel", SIZES),
    "bert_masked": ("BertForMaskedLM", SIZES | {"hidden_act": "relu", "layer_norm_eps": 0.01}),
    "bert_classifier": ("BertForSequenceClassification", SIZES | LABELS),
    "bert_tagger": ("BertForTokenClassification", SIZES | LABELS),
    "roberta_masked": ("RobertaForMaskedLM", SIZES | {"type_vocab_size": 1}),
    "xlm_classifier": ("XLMRobertaForSequenceClassification", SIZES | LABELS),
    "distilbert_masked": ("DistilBertForMaskedLM", DISTILBERT),
    "distilbert_classifier": ("DistilBertForSequenceClassification", DISTILBERT | LABELS),
    "t5": ("T5ForConditionalGeneration", T5),
    "flan": ("T5ForConditionalGeneration", FLAN),
    "bart": ("BartForConditionalGeneration", BART),
}
PROBLEMS = {
    "LMHeadModel": "LanguageModelling",
    "CausalLM": "LanguageModelling",
    "MaskedLM": "MaskedLM",
    "SequenceClassification": "Classification",
    "TokenClassification": "Tagging",
    "ConditionalGeneration": "Translation",
    "Model": "Contrast",
}


def reference(name, folder):
    architecture, settings = MODELS[name]
    kind = getattr(transformers, architecture)
    ends = {"bos_token_id": 0, "eos_token_id": 2}
    kind(kind.config_class(vocab_size=VOCAB_SIZE, **ends, **settings)).save_pretrained(folder)
    file = folder / "model.safetensors"
    shapes = {key: x.shape for key, x in safetensors.numpy.load_file(file).items()}
    if name == "flan":  # transformers 5 unties T5's output only when it finds one that differs.
        shapes["lm_head.weight"] = shapes["shared.weight"]
    safetensors.numpy.save_file({key: weight(key, shape) for key, shape in shapes.items()}, file)
    problem = next(PROBLEMS[end] for end in PROBLEMS if architecture.endswith(end))
    outputs = their_outputs(their_model(str(folder), problem), IDS, TARGET)
    return {
        "problem": problem,
        "config": json.loads((folder / "config.json").read_text()),
        "tensors": dict(sorted(shapes.items())),
        "outputs": {
            key: [round(float(x), 6) for x in sample(values)] for key, values in outputs.items()
        },
    }


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        made = {name: reference(name, Path(scratch, name)) for name in sys.argv[1:] or MODELS}
    lines = [f'"{name}": {json.dumps(made.get(name) or references()[name])}' for name in MODELS]
    REFERENCES.write_text("{\n" + ",\n".join(lines) + "\n}\n")
