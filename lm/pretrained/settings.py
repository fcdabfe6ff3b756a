"""Checks a `config.json`. Each setting is implemented, known to change nothing, or refused."""

import logging
import math
import re

from lm.pretrained.family import Config, Family, Malformed, Unsupported

_log = logging.getLogger(__name__)

# Suggestions for decoding. In lm, a command's flags decide.
_DECODING = re.compile(
    r"do_sample|temperature|top_[kp]|(typical|min)_p|num_(beams|beam_groups|return_sequences)"
    r"|(max|min)_(length|new_tokens)|\w+_penalty|early_stopping|(encoder_)?no_repeat_ngram_size"
    r"|bad_words_ids|(begin_)?suppress_tokens|remove_invalid_values|forced_eos_token_id"
)
# Read elsewhere, or about the files, the first weights, or how another library runs the model.
_GENERAL = re.compile(
    r"_.*|.*_version|.*_token_ids?|model_type|architectures|id2label|label2id|num_labels"
    r"|(torch_)?dtype|name_or_path|tokenizer_class|finetuning_task|task_specific_params|prefix"
    r"|initializer_(range|factor)|init_std|use_(cache|bfloat16)|gradient_checkpointing|output_.*"
    r"|return_dict.*|torchscript|tf_legacy_loss|chunk_size_feed_forward|attn_implementation"
    r"|transformers\.js_config|unsloth_.*|sentence_transformers|sbert_.*"
)
_FIXED = {
    "add_cross_attention": False,
    "is_decoder": False,
    "is_encoder_decoder": False,
    "tie_encoder_decoder": False,
    "pruned_heads": {},
    "problem_type": "single_label_classification",
    "auto_map": {},
    "quantization_config": {},
}


def checked(given: Config, family: Family) -> Config:
    """`given`, with the family's defaults for what it leaves out."""
    fixed = _FIXED | family.fixed
    config = dict(family.defaults)
    for setting, value in given.items():
        if value is None and setting != "sliding_window":  # There, null is not the default.
            continue
        config[setting] = value
        if setting in family.defaults:
            _check_type(setting, value, family.defaults[setting])
        elif setting in fixed:
            if value != fixed[setting]:
                raise Unsupported(
                    setting, value, repr(fixed[setting]) if fixed[setting] != {} else None
                )
        elif value is not None and not _changes_nothing(setting, family):
            raise Unsupported(setting, value)
    return config


def mention_decoding(name: str, config: Config) -> None:
    given = {key: value for key, value in config.items() if value is not None}
    suggested = [f"{key}={value}" for key, value in given.items() if _DECODING.fullmatch(key)]
    if suggested:
        _log.info(
            "%s suggests %s. In lm, the flags alone set decoding.", name, ", ".join(suggested)
        )


def _changes_nothing(setting: str, family: Family) -> bool:
    return any(re.fullmatch(pattern, setting) for pattern in (family.inert, _GENERAL, _DECODING))


def _check_type(setting: str, value: object, default: object) -> None:
    """A default of 0 stands for a size that follows from the others."""
    if value is None or default is None:
        return
    if isinstance(default, float):
        wanted = "a number, 0 or more"
        fits = type(value) in (int, float) and 0 <= value < math.inf  # type: ignore[operator]
    elif type(default) is int:
        least = 0 if setting.endswith("_id") else 1
        wanted, fits = f"a whole number from {least} up", type(value) is int and value >= least
    else:
        wanted, fits = f"a {type(default).__name__}", type(value) is type(default)
    if not fits:
        raise Malformed(f"{setting} is {value!r}, not {wanted}")
