"""Tabulates and plots BLEU against the source's length, for files of translations."""

import argparse
from pathlib import Path

import numpy as np

from lm.data import read_pairs
from lm.metrics import bootstrap_interval, score_translations
from lm.metrics.bleu import bleu_per_sentence, choose_tokenizer
from lm.ui.figures import new_figure
from lm.ui.output import print_table

GROUPS = 5  # Of about equal size.


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("translations", nargs="+", help="Each as `lm predict` writes them.")
    parser.add_argument("--data", required=True, help="The sources.")
    parser.add_argument("--targets", help="The references, unless --data holds them.")
    parser.add_argument("--output", required=True, help="A .png, .svg or .pdf file.")
    arguments = parser.parse_args()
    pairs = read_pairs(arguments.data, arguments.targets)
    names = [Path(file).stem for file in arguments.translations]
    systems = np.array([read_pairs(arguments.data, f).targets for f in arguments.translations])
    lengths = np.array([len(source.split()) for source in pairs.sources])
    group = np.searchsorted(np.quantile(lengths, np.arange(1, GROUPS) / GROUPS), lengths)
    cut = choose_tokenizer(pairs.targets)

    def measure(chosen: np.ndarray) -> list[tuple[float, float, float]]:
        """Each system's BLEU, and the ends of its 95% interval."""
        texts, references = systems[:, chosen].tolist(), pairs.select(chosen).targets
        return [
            (score_translations(own, references, cut).bleu, *bootstrap_interval(draws, len(own)))
            for own in texts
            for draws in [bleu_per_sentence(own, references, cut).resample()]
        ]

    members = [*(group == number for number in np.unique(group)), group >= 0]
    labels = [f"{lengths[chosen].min()}-{lengths[chosen].max()}" for chosen in members]
    figures = np.array(list(map(measure, members)))  # [groups and the whole, systems, 3]
    rows = (
        [label, int(chosen.sum()), *("{:.1f} [{:.1f}, {:.1f}]".format(*each) for each in row)]
        for label, chosen, row in zip(labels, members, figures, strict=True)
    )
    print_table(rows, ["words", "sentences", *names])
    print(score_translations(systems[0].tolist(), pairs.targets).bleu_signature)
    with new_figure(arguments.output, height=4) as figure:
        axes = figure.subplots()
        for name, (bleu, low, high) in zip(names, figures[:-1].transpose(1, 2, 0), strict=True):
            axes.plot(labels[:-1], bleu, "o-", label=name)
            axes.fill_between(labels[:-1], low, high, alpha=0.15)
        axes.set(xlabel="words in the source", ylabel="BLEU, with 95% intervals", ylim=(0, None))
        axes.legend()


if __name__ == "__main__":
    main()
