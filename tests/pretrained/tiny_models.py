"""Tiny models in Hugging Face's layout, written without `transformers`.

`references.json` holds each one's config, the names and shapes of its tensors, and what
`transformers` computes from them. The weights themselves follow from their names.
"""

import functools
import json
import zlib
from pathlib import Path

import numpy as np
import safetensors.numpy

from lm.text.definitions import add_special_tokens, define

REFERENCES = Path(__file__).with_name("references.json")
SPECIALS = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]
ROLES = dict(zip(("bos", "pad", "eos", "unk", "mask"), SPECIALS, strict=True))
PIECES = [*SPECIALS, *"▁abcdefghijklmnopqrstuvwxyz.\n"]
VOCAB_SIZE = len(PIECES) + 2  # Real tables have spare rows too.
IDS = [0, *np.random.RandomState(0).randint(5, len(PIECES), 18).tolist(), 2]
TARGET = [2, 9, 30, 6, 6, 21, 12]


@functools.cache
def references():
    return json.loads(REFERENCES.read_text())


def sample(values):
    """A few dozen numbers from all over an output, each of which depends on every weight."""
    return values.ravel()[np.linspace(0, values.size - 1, min(values.size, 40)).astype(int)]


def weight(name, shape):
    # Unlike NumPy's newer generators, RandomState promises the same numbers for ever.
    noise = np.random.RandomState(zlib.crc32(name.encode())).normal(0, 0.3, shape)
    return (noise + (len(shape) == 1 and name.endswith("weight"))).astype(np.float32)


def weights(name):
    return {key: weight(key, shape) for key, shape in references()[name]["tensors"].items()}


def numbered(pieces):
    return {piece: id for id, piece in enumerate(pieces)}


def write_tokenizer(folder, framed=True, **settings):
    spaces = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always", "split": True}
    frame = {"type": "BertProcessing", "sep": ["</s>", 2], "cls": ["<s>", 0]}
    definition = define(
        {"type": "BPE", "vocab": numbered(PIECES), "unk_token": "<unk>"},
        pre_tokenizer=spaces,
        post_processor=frame if framed else None,
        decoder=spaces,
    )
    add_special_tokens(definition, SPECIALS)
    write_json(folder / "tokenizer.json", definition)
    roles = {f"{role}_token": token for role, token in ROLES.items()}
    write_json(folder / "tokenizer_config.json", roles | settings)


def write_json(path, value):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(value))


def write_model(folder, name, tensors=None, **changes):
    """The reference model `name`, with other `tensors` or with `changes` to its config."""
    reference = references()[name]
    write_json(folder / "config.json", reference["config"] | changes)
    safetensors.numpy.save_file(tensors or weights(name), folder / "model.safetensors")
    write_tokenizer(folder, framed=reference["problem"] != "LanguageModelling")
    return folder


def sentence_model(folder, pooling, modules=("Transformer", "Pooling", "Normalize")):
    write_model(folder, "bert_masked")
    listed = [
        {"path": f"{i}_{m}" if i else "", "type": f"sentence_transformers.models.{m}"}
        for i, m in enumerate(modules)
    ]
    write_json(folder / "modules.json", listed)
    write_json(folder / "1_Pooling/config.json", pooling)
    write_json(folder / "sentence_bert_config.json", {"max_seq_length": 24, "do_lower_case": True})
    return folder
