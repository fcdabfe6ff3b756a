"""A language model in a report, and the figures of its calibration and its context ablation."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from lm import storage
from lm.data import Corpus
from lm.data.batches.responses import encode_responses
from lm.data.parallel import Pairs
from lm.inference import calibrate, generate
from lm.inference.ablation import Ablation
from lm.inference.calibration import Calibration
from lm.inference.decoding.generation import TextStream
from lm.inference.scoring import score_documents
from lm.kinds.language_model.problem import SAMPLE_TOKENS
from lm.problem.panels import Inspected, reliability_plot
from lm.readable import excerpt
from lm.ui.figures import new_figure
from lm.ui.panels import Listing, Panel, Passage, Samples, Shaded, number

_SAMPLES = 3
_TEMPERATURE = 0.8
_PASSAGE_BYTES = 700
_DARKEST_BITS = 16
_CALIBRATION_BYTES = 100_000
_CALIBRATION_WORK = 4e9  # Tokens times a network's parameters.
_LABELS = {"truncate": "farther tokens dropped", "shuffle": "farther tokens shuffled"}


def samples(run: Inspected) -> Iterator[Panel]:
    model, valid = run.model, getattr(run.data, "valid", None)
    if kept := storage.read_rows(storage.as_path(run.stored.name) / "samples.jsonl"):
        ends = kept[0]["step"], kept[-1]["step"]
        yield Listing(
            "Sampled completions",
            "From the first validation and the latest. The run's samples.jsonl has those between.",
            header := ("step", "prompt", "completion", "reward"),
            [[number(row[name]) for name in header] for row in kept if row["step"] in ends],
        )
        return
    if not isinstance(valid, Pairs):
        found = (
            generate(model, "", SAMPLE_TOKENS, _TEMPERATURE, seed=seed) for seed in range(_SAMPLES)
        )
        caption = f"With no prompt, at temperature {_TEMPERATURE}."
        yield Samples("Samples", caption, [text.strip("\n") for text in found])
        return
    rows = []
    encoded = encode_responses(model.tokenizer, valid, model.joins_pairs)
    for pair, (ids, mask) in zip(valid.rows[:_SAMPLES], encoded, strict=False):
        response = generate(model, ids[: mask.argmax()], SAMPLE_TOKENS, 0, long_prompt="cut")
        rows.append([excerpt(text.strip()) for text in (pair.source, response, pair.target)])
    caption = "Greedy, for the first validation prompts."
    yield Listing("Responses", caption, ("prompt", "model", "reference"), rows)


def surprisal(run: Inspected) -> Iterator[Panel]:
    model, valid = run.model, getattr(run.data, "valid", None)
    if not isinstance(valid, Corpus):
        return
    pieces = []
    for ids, logprobs in score_documents(model, model.documents(valid.head(_PASSAGE_BYTES))):
        stream, bits = TextStream(model.tokenizer, [], False, ()), 0.0
        for place, (id, logprob) in enumerate(zip(ids.tolist(), logprobs, strict=True), 1):
            bits -= logprob / math.log(2)
            text = stream.add([id], final=place == len(ids))
            text += "\u00b6" if id == model.tokenizer.eos_id else ""
            if text:  # Otherwise it is a part of a character, and counts with the rest.
                pieces.append(Shaded(text, min(bits / _DARKEST_BITS, 1), f"{bits:.1f} bits"))
                bits = 0.0
        pieces.append(Shaded("\n", 0))
    caption = (
        f"The validation text's first tokens. The darkest cost {_DARKEST_BITS} bits or more; "
        "point at one for its figure."
    )
    yield Passage("Surprisal", caption, pieces)


def calibration(run: Inspected) -> Iterator[Panel]:
    model, valid = run.model, getattr(run.data, "valid", None)
    if not isinstance(valid, Corpus):
        return
    affordable = math.inf if run.stored.fitted else _CALIBRATION_WORK / model.parameters
    tokens = int(np.clip(affordable, 256, 2048))
    found = calibrate(model, valid.head(_CALIBRATION_BYTES), max_tokens=tokens, bins=10)
    curves = {
        "as trained": found.before.reliability,
        f"at temperature {found.temperature:.2f}": found.after.reliability,
    }
    caption = f"{found.tokens:,} validation tokens; the temperature was fitted on others"
    yield reliability_plot(curves, caption)


def plot_reliability(calibration: Calibration, path: storage.PathLike) -> None:
    """Accuracy against confidence, above the number of tokens in each bin."""
    with new_figure(path, height=5.5) as figure:
        top, bottom = figure.subplots(2, sharex=True, height_ratios=(3, 1))
        top.plot([0, 1], [0, 1], ":", color="grey")
        curves = {
            "as trained": calibration.before.reliability,
            f"temperature {calibration.temperature:.3f}": calibration.after.reliability,
        }
        for name, curve in curves.items():
            confidence = [bin.confidence for bin in curve.bins]
            label = f"{name}: ECE {curve.ece:.4f}"
            top.plot(confidence, [bin.accuracy for bin in curve.bins], "o-", label=label)
            bottom.plot(confidence, [bin.count for bin in curve.bins], "o-")
        top.set(ylabel="accuracy", title=f"Reliability on {calibration.tokens:,} tokens")
        top.legend()
        bottom.set(xlabel="probability of the likeliest token", ylabel="tokens", ylim=(0, None))


def plot_ablation(ablations: Sequence[Ablation], path: storage.PathLike) -> None:
    """Loss against intact history, with bars of one standard error of the excess loss."""
    with new_figure(path, height=4) as figure:
        axes = figure.subplots()
        for ablation in ablations:
            rows = ((p.history, p.loss, p.standard_error) for p in ablation.points)
            label = f"{_LABELS[ablation.mode]} ({ablation.tokens:,} targets)"
            axes.errorbar(*zip(*rows, strict=True), fmt="o-", capsize=3, label=label)
        axes.set_xscale("log", base=2)
        ticks = sorted({point.history for ablation in ablations for point in ablation.points})
        axes.set_xticks(ticks, map(str, ticks))
        axes.set(xlabel="tokens of intact history", ylabel="loss (nats per token)")
        axes.legend()
