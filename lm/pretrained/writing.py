"""From one of our models to a folder that `transformers` loads."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import safetensors.numpy
from etils import epath

from lm import storage
from lm.config import build
from lm.errors import require
from lm.layers.weights import unpacked
from lm.pretrained.family import Config
from lm.pretrained.fitting import find_fit
from lm.pretrained.folder import CONFIG_FILE, GENERATION_FILE
from lm.pretrained.model import Pretrained
from lm.pretrained.names import named_weights
from lm.pretrained.portable import portable
from lm.pretrained.sentences import sentence_files
from lm.pretrained.tensors import INDEX_FILE, WEIGHTS_FILE
from lm.pretrained.vocabularies import TEMPLATE_FILE, TOKENIZER_FILE, TOKENIZER_SETTINGS_FILE
from lm.text.imported import ImportedTokenizer

SHARD_BYTES = 2 * 10**9  # About this much is in memory, twice, while a file is written.


def write_pretrained(model: Pretrained, output: storage.PathLike) -> None:
    """Writes float32 weights. The config comes last, so a folder that has one is whole."""
    storage.new_folder(output)
    family, architecture, config, _ = find_fit(model)
    tokenizer = portable(model.tokenizer, causal=model.task == "next_token")
    require(
        config.get("pad_token_id", tokenizer.pad_id) == tokenizer.pad_id,
        f"{model.name} cannot be written for transformers: {family.model_type} counts positions "
        "from its padding token's id. Train it with model.positions.offset=0.",
    )
    ids = _token_ids(model, tokenizer)
    config |= ids | {"eos_token_id": tokenizer.eos_id, "dtype": "float32"}
    files = {TOKENIZER_SETTINGS_FILE: _tokenizer_settings(model, tokenizer)}
    if model.labels:
        config["id2label"] = dict(enumerate(model.labels))
        config["label2id"] = {label: id for id, label in enumerate(model.labels)}
    if model.task in ("next_token", "translate"):
        files[GENERATION_FILE] = ids
    if model.task == "embed" and model.head:
        files |= sentence_files(build(model.head), model.network["width"], model.length)

    params = unpacked(model.read_params())
    with storage.output_folder(output, last=CONFIG_FILE) as folder:
        _write_weights(folder, named_weights(params, family, architecture))
        storage.write_bytes(folder / TOKENIZER_FILE, tokenizer.definition.encode())
        if tokenizer.chat_template:
            storage.write_bytes(folder / TEMPLATE_FILE, tokenizer.chat_template.encode())
        for name, content in (files | {CONFIG_FILE: config}).items():
            storage.write_json(folder / name, content)


def _token_ids(model: Pretrained, tokenizer: ImportedTokenizer) -> Config:
    stops = list(tokenizer.stop_ids)
    ids = {"bos_token_id": tokenizer.bos_id, "pad_token_id": tokenizer.pad_id}
    if model.task == "translate":
        prompt = model.decoder_prompt or (tokenizer.bos_id,)
        ids |= zip(("decoder_start_token_id", "forced_bos_token_id"), prompt, strict=False)
        if tokenizer.pad_id is None:  # An encoder-decoder of theirs cannot train without one.
            ids["pad_token_id"] = tokenizer.eos_id
    return ids | {"eos_token_id": stops if len(stops) > 1 else stops[0]}


def _tokenizer_settings(model: Pretrained, tokenizer: ImportedTokenizer) -> dict[str, Any]:
    segments = ["token_type_ids"] if model.network.get("segments", 0) > 1 else []
    return {
        "tokenizer_class": "PreTrainedTokenizerFast",  # Runs tokenizer.json as it stands.
        "model_max_length": model.length,
        "model_input_names": ["input_ids", *segments, "attention_mask"],
        "clean_up_tokenization_spaces": False,
        **tokenizer.roles,
    }


def _write_weights(folder: epath.Path, tensors: Iterable[tuple[str, np.ndarray]]) -> None:
    files: dict[str, str] = {}
    size = 0
    for number, shard in enumerate(_shards(tensors), 1):
        file = f"model-{number:05}.safetensors"
        storage.write_bytes(folder / file, safetensors.numpy.save(shard, {"format": "pt"}))
        files |= dict.fromkeys(shard, file)
        size += sum(tensor.nbytes for tensor in shard.values())
    if number == 1:
        (folder / file).replace(folder / WEIGHTS_FILE)
    else:
        storage.write_json(
            folder / INDEX_FILE, {"metadata": {"total_size": size}, "weight_map": files}
        )


def _shards(tensors: Iterable[tuple[str, np.ndarray]]) -> Iterator[dict[str, np.ndarray]]:
    shard: dict[str, np.ndarray] = {}
    for name, tensor in tensors:
        if shard and sum(x.nbytes for x in (tensor, *shard.values())) > SHARD_BYTES:
            yield shard
            shard = {}
        shard[name] = tensor
    yield shard
