"""Makes a smaller copy of a network, and measures what that costs."""

import dataclasses
import os
from typing import Any

from lm import storage
from lm.data import Corpus
from lm.data.formats.files import Source
from lm.errors import require
from lm.experiment.export import network_of
from lm.experiment.use import evaluate
from lm.inference import Decoding, TextModel, complete
from lm.problem.show import require_settings
from lm.saved.loading import is_stored, load, open_stored
from lm.saved.placement import MeshLike, Placement
from lm.saved.weights import DESCRIPTION, is_quantized, write_quantized

_SAMPLES = Decoding(max_tokens=128, n=8)


@dataclasses.dataclass(frozen=True)
class Quantization:
    output: str
    bits: int
    parameters: int
    float32_bytes: int
    bytes: int  # Of the weights, in memory.
    disk_bytes: int  # Of the whole folder.
    ratio: float  # `bytes` to `float32_bytes`.
    measured_on: str | None
    before: dict[str, float]
    after: dict[str, float]


def quantize(
    model: Any,
    output: storage.PathLike,
    bits: int = 8,
    data: Corpus | Source | None = None,
    trust_code: bool = False,
    dtype: str = "auto",
    mesh: MeshLike = None,
    **reading: Any,
) -> Quantization:
    """Writes a folder that `lm.load` opens, and evaluates both models on `data`.

    `model` is a path, or a model that is in memory.
    With no `data`, a language model is measured on text drawn from the original, where the
    logarithm of the ratio of the perplexities estimates the divergence between the two.
    `reading` is passed to `lm.evaluate`, as in `stride=1024`.
    """
    import jax

    from lm.layers.weights import Weight
    from lm.models.quantization import quantized

    folder = storage.new_folder(output)
    require(data or not reading, f"There is no data to read with {', '.join(reading)}. Add --data.")
    if isinstance(model, str | os.PathLike):
        require(is_stored(model), f"{model} is not a neural network, and this needs one.")
        require(not is_quantized(model), f"{model} is quantized already. Give its original.")
        stored = open_stored(model, trust_code)
    else:
        stored, trust_code = network_of(model), True  # Its code is running already.
        leaves = jax.tree.leaves(stored.params, lambda x: isinstance(x, Weight))
        is_rounded = any(isinstance(x, Weight) for x in leaves)
        require(not is_rounded, f"{model.name} is quantized already. Give its original.")
    stored = dataclasses.replace(stored, placement=Placement.of(dtype, mesh))
    params = quantized(stored.params, bits, stored.facts.get("roles"))

    # Through a copy, so that its weights leave the devices with it.
    original = dataclasses.replace(stored, read_params=lambda: stored.params).load()
    require_settings(original.evaluate, original, reading)
    if data is None and isinstance(original, TextModel):
        data = _own_text(original)
    before = _figures(original, data, reading)  # First, so that bad data leaves nothing behind.
    del original
    with storage.output_folder(output, last=DESCRIPTION) as staged:
        write_quantized(stored, params, bits, staged)
    after = _figures(load(folder, trust_code, dtype=dtype, mesh=mesh), data, reading)

    size, parameters = sum(x.nbytes for x in jax.tree.leaves(params)), stored.parameters
    on_disk = sum(file.stat().length for file in storage.files_under(folder))
    sizes = 4 * parameters, size, on_disk, size / (4 * parameters)
    measured_on = str(data) if data else None
    return Quantization(str(output), bits, parameters, *sizes, measured_on, before, after)


def _own_text(model: TextModel) -> Corpus | None:
    [samples] = complete(model, [""], _SAMPLES)
    text = "\n".join(sample.text for sample in samples)
    name = "text drawn from the original"
    return Corpus.from_text(text, model.split, name) if text.strip() else None


def _figures(model: Any, data: Corpus | Source | None, reading: dict[str, Any]) -> dict[str, float]:
    if data is None:
        return {}
    scores = evaluate(model, data, **reading)
    return {name: getattr(scores, name) for name in model.metrics if hasattr(scores, name)}
