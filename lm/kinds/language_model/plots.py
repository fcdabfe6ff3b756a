"""Figures of calibration and of the context ablation."""

from collections.abc import Sequence

from lm import storage
from lm.inference.ablation import Ablation
from lm.inference.calibration import Calibration
from lm.ui.figures import new_figure

_LABELS = {"truncate": "farther tokens dropped", "shuffle": "farther tokens shuffled"}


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
