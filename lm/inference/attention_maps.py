"""Where each head of a network looks while it reads a text."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from lm.data.batches.buckets import pad
from lm.data.batches.parallel import ParallelBatch
from lm.data.parallel import Pairs
from lm.errors import require
from lm.models import Decoder, Encoder
from lm.models.running import apply
from lm.text import Tokenizer


class AttentionMap(NamedTuple):
    kind: str  # "encoder" or "decoder" for self-attention, or "cross".
    layer: int  # From 0.
    weights: np.ndarray  # [H, Q, K]. Each query's sum to 1.
    queries: Sequence[str]  # The tokens that are read; for "cross", those that are predicted.
    keys: Sequence[str]


def self_attention_maps(
    network: Encoder | Decoder, params: Any, tokenizer: Tokenizer, ids: np.ndarray
) -> list[AttentionMap]:
    _require_room(len(ids), network.context)
    row, pieces = pad([ids]), _pieces(tokenizer, ids)
    sown = _sown(network, params, "read", row.tokens, row.positions)
    return list(_self_maps("decoder" if network.causal else "encoder", sown, pieces))


def translator_maps(model: Any, source: str, target: str | None) -> list[AttentionMap]:
    """With no `target`, the maps are those of the model's own greedy translation."""
    if target is None:
        [target] = model.predict(Pairs.of([source]), beams=1)
    ids = model.format.source(source), model.format.target(target)
    _require_room(max(len(ids[0]), len(ids[1]) - 1), model.network.context)
    batch = ParallelBatch.of(pad(ids[:1]), pad(ids[1:]))
    given = batch.source, batch.source_positions, batch.inputs, batch.positions
    sown = _sown(model.network, model.params, "__call__", *given)
    sources, targets = map(_pieces, model.format.sides, ids)
    maps = [
        AttentionMap("cross", layer, np.asarray(weights[0][0]), targets[1:], sources)
        for layer, parts in _layers(sown.get("decoder", {}))
        if (weights := parts.get("cross", {}).get("attention") or parts["mixer"].get("glimpses"))
    ]
    maps += _self_maps("encoder", sown.get("encoder", {}), sources)
    return [*maps, *_self_maps("decoder", sown.get("decoder", {}), targets[:-1])]


def _sown(network: Any, params: Any, method: str, *inputs: np.ndarray) -> dict[str, Any]:
    @jax.jit
    def read(params: Any, *inputs: jax.Array) -> Any:
        return apply(network, params, *inputs, method=method, mutable="intermediates")[1]

    return dict(read(params, *inputs).get("intermediates", {}))


def _layers(sown: dict[str, Any]) -> list[tuple[int, dict[str, Any]]]:
    stack = sown.get("stack", {})
    return sorted((int(n.removeprefix("layer_")), {"mixer": {}} | p) for n, p in stack.items())


def _self_maps(kind: str, sown: dict[str, Any], pieces: Sequence[str]) -> Iterator[AttentionMap]:
    """A sparse pattern weighs only some keys, which it names by their distance."""
    for layer, parts in _layers(sown):
        if "attention" not in parts["mixer"]:
            continue
        weights, distance = (np.asarray(parts["mixer"][n][0][0]) for n in ("attention", "distance"))
        heads, length, _ = weights.shape
        head, query, _ = np.indices(weights.shape)
        full = np.zeros((heads, length, length), np.float32)
        np.add.at(full, (head, query, (query - distance).clip(0, length - 1)), weights)
        # After downsampling, a place holds several tokens.
        names = pieces if length == len(pieces) else list(map(str, range(length)))
        yield AttentionMap(kind, layer, full, names, names)


def _pieces(tokenizer: Tokenizer, ids: np.ndarray) -> list[str]:
    return [tokenizer.piece(id) for id in ids.tolist()]


def _require_room(length: int, context: int) -> None:
    require(
        length <= context,
        f"The text has {length:,} tokens, and the model's context is {context:,}. Shorten it.",
    )
