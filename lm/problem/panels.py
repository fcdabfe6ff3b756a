"""The panels of a report that several kinds show. This imports no jax."""

import collections
import itertools
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from lm.data import Corpus, Labelled, Tagged
from lm.data.parallel import Pairs
from lm.inference import WordVectors
from lm.metrics import reliability, score_labels
from lm.metrics.calibration import Reliability
from lm.problem.protocol import Setup
from lm.readable import excerpt
from lm.saved.stored import Stored
from lm.saved.vectors import embedding_table
from lm.ui.charts import Line, Scale, chart, percent
from lm.ui.figures import project
from lm.ui.panels import Cloud, Listing, Matrix, Panel, Plot, Point, Shaded

_WORK = 1e12  # The most characters times a network's parameters.
_MOST_CLASSES, _WORST = 20, 10

_ATTENDED_TOKENS = 18
MAPPED_WORDS = 150
_CHARACTER, _LINE = 0.9, 3.0  # A label's size, in percent of the narrowest that a cloud is drawn.


class Inspected(NamedTuple):
    """A run, as a report looks at it."""

    stored: Stored
    model: Any  # As `lm.load` gives it.
    problem: Any
    setup: Setup
    data: Any = None  # As the problem reads it, or None if it is gone.


def reliability_plot(curves: dict[str, Reliability], sample: str) -> Plot:
    lines = [Line("perfect calibration", -1, np.arange(2.0), np.arange(2.0), style="guide")]
    for colour, (name, curve) in enumerate(curves.items()):
        x, y, count = np.array([(b.confidence, b.accuracy, b.count) for b in curve.bins]).T
        # Agresti and Coull's standard error, which a bin of one right answer does not bring to 0.
        shrunk = (y * count + 2) / (count + 4)
        error = np.sqrt(shrunk * (1 - shrunk) / (count + 4))
        lines.append(Line(f"{name}: ECE {curve.ece:.3f}", colour, x, y, (y - error, y + error)))
    x, count = np.array([(b.confidence, b.count) for b in next(iter(curves.values())).bins]).T
    lines.append(Line("share of the answers", -1, x, count / count.sum()))
    whole = Scale.around(np.arange(2.0), margin=0.02)
    return Plot(
        "Reliability",
        f"How often the likeliest answer is right, within a standard error. On {sample}.",
        {"": chart(lines, whole, whole, ("confidence", "accuracy"))},
        [(line.name, line.colour) for line in lines[1:]],
    )


def affordable_rows(run: Inspected, lengths: Sequence[int]) -> np.ndarray:
    """All the rows, or for a large network some at even intervals."""
    work = 0 if run.stored.fitted else sum(lengths) * run.model.parameters
    return np.arange(0, len(lengths), int(work // _WORK) + 1)


def error_panels(
    true: Sequence[str],
    predicted: Sequence[str],
    confidence: np.ndarray,
    known: Sequence[str],
    unit: str,
    text_of: Callable[[int], str],
) -> Iterator[Panel]:
    scores, sample = score_labels(true, predicted, confidence, known), f"{len(true):,} {unit}"
    right = np.array([a == b for a, b in zip(true, predicted, strict=True)])
    yield _confusion(list(scores.classes), np.array(scores.confusion), sample)
    yield reliability_plot({"the model": reliability(confidence, right)}, sample)
    wrong = [row for row in np.argsort(-confidence, kind="stable") if not right[row]]
    if wrong:
        yield Listing(
            "Worst errors",
            f"The most confident of {len(wrong):,}. Some may be wrongly labelled.",
            ("text", "label", "predicted", "confidence"),
            [
                (excerpt(text_of(row)), true[row], predicted[row], f"{confidence[row]:.1%}")
                for row in wrong[:_WORST]
            ],
        )


def _confusion(names: Sequence[str], counts: np.ndarray, sample: str) -> Matrix:
    caption = f"Rows are labels and columns predictions, shaded by share of the row. On {sample}."
    errors = counts.sum(0) + counts.sum(1) - 2 * counts.diagonal()
    kept = np.sort(np.argsort(-errors, kind="stable")[:_MOST_CLASSES])
    if len(kept) < len(names):
        caption += f" Of {len(names):,} classes, these have the most errors."
    shares = counts / np.maximum(counts.sum(1, keepdims=True), 1)
    cells = [
        [
            Shaded(f"{counts[i, j]:,}" if counts[i, j] else "", shares[i, j], f"{shares[i, j]:.1%}")
            for j in kept
        ]
        for i in kept
    ]
    shown = [names[i] for i in kept]
    return Matrix("Confusion matrix", caption, shown, shown, cells)


def validation_texts(run: Inspected, count: int) -> list[str]:
    """The first that are not blank: lines, examples, sentences or sources. None without data."""
    valid, texts = getattr(run.data, "valid", None), list[str]()
    if isinstance(valid, Corpus):
        texts = _beginning(valid, 200 * count).split("\n")
    elif isinstance(valid, Labelled):
        texts = list(valid.texts)
    elif isinstance(valid, Tagged):
        texts = list(map(" ".join, valid.words))
    elif isinstance(valid, Pairs):
        texts = valid.sources
    return list(itertools.islice(filter(None, map(str.strip, texts)), count))


def _beginning(corpus: Corpus, size: int) -> str:
    return "".join(chunk.text + "\n" * chunk.last for chunk in corpus.head(size).chunks())


def attention(run: Inspected) -> Iterator[Panel]:
    """Of the first layer and the last, on a validation text of about the right length."""
    if texts := validation_texts(run, 20):
        yield from attention_panels(run.stored, [run.stored.tokenizer], [[t] for t in texts])


def attention_panels(
    stored: Stored, sides: Sequence[Any], examples: Sequence[Sequence[str]]
) -> Iterator[Panel]:
    """Each example is a text for each of the tokenizers in `sides`."""
    if stored.fitted or not stored.tokenizer:
        return
    from lm.saved.attention import stored_maps  # Imports jax.

    room = min(_ATTENDED_TOKENS, stored.config["data"]["context"] // 2)
    encoded = [[t.encode(x) for t, x in zip(sides, row, strict=False)] for row in examples]
    fitting = min(encoded, key=lambda ids: abs(max(map(len, ids)) - room + 2))
    maps = stored_maps(stored, *(t.decode(x[:room]) for t, x in zip(sides, fitting, strict=True)))
    maps = [each for each in maps if each.kind == maps[0].kind]
    for each in maps[:: max(len(maps) - 1, 1)]:
        cells = [[Shaded("", w**0.5, f"{w:.2f}") for w in row] for row in each.weights.mean(0)]
        title = f"{'Cross-attention' if each.kind == 'cross' else 'Attention'}, layer {each.layer}"
        caption = "Where the token of each row looks: the mean of the heads."
        yield Matrix(title, caption, each.queries, each.keys, cells)


def word_map(run: Inspected) -> Iterator[Panel]:
    if run.stored.fitted or "embedding" not in run.stored.body_params:
        return
    table = embedding_table(run.stored)
    words = common_words(run, table)[:MAPPED_WORDS]
    if len(words) >= 3:
        yield cloud_of("Embeddings", "common tokens", words, table.vectors[table.rows(words)])


def common_words(run: Inspected, table: WordVectors) -> list[str]:
    """The commonest in validation first. Of the others, a vocabulary lists the commoner first."""
    counts = collections.Counter(" ".join(validation_texts(run, 2000)).split())
    words = [word for word in table.words if word.isalpha()]
    longer = [word for word in words if len(word) > 2 or not word.isascii()]
    chosen = longer if len(longer) >= MAPPED_WORDS // 3 else words or list(table.words)
    return sorted(chosen, key=lambda word: -counts[word])


def cloud_of(title: str, what: str, labels: Sequence[str], vectors: np.ndarray) -> Cloud:
    """Where labels would cover each other, the earlier one is shown."""
    points, boxes = [], list[tuple[float, float, float]]()
    shares = [Scale.around(axis).share(axis) for axis in project(vectors, "tsne").T.astype(float)]
    for label, x, y in zip(labels, *(map(percent, axis) for axis in shares), strict=True):
        label = excerpt(label, 32)
        half = _CHARACTER * sum(1 + (unicodedata.east_asian_width(c) in "WF") for c in label) / 2
        x = round(half + x * (1 - half / 50), 2)  # Keeps the label inside.
        is_free = all(abs(x - a) > half + w + 0.5 or abs(y - b) > _LINE for a, b, w in boxes)
        boxes += [(x, y, half)] if is_free else []
        points.append(Point(label, x, y, is_free))
    caption = f"t-SNE of {len(labels):,} {what}. Point at a dot for a label that had no room."
    return Cloud(title, caption, points)
