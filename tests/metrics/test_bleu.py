import dataclasses
import math
from types import SimpleNamespace

import numpy as np
import pytest
import sacrebleu
from sacrebleu.significance import PairedTest

from lm.errors import UserError
from lm.metrics import score_translations
from lm.metrics.bleu import bleu_per_sentence
from lm.metrics.intervals import bootstrap_draws, rank
from support import made_up_prose


def test_bleu_is_cased_detokenised_and_penalises_brevity():
    scores = score_translations(["a b c d E."], ["a b c d e. f"])
    precisions = 5 / 6 * 3 / 5 * 2 / 4 * 1 / 3
    assert scores.bleu == pytest.approx(100 * math.exp(1 - 7 / 6) * precisions**0.25)
    assert scores.length_ratio == pytest.approx(6 / 7)
    assert scores.chrf == sacrebleu.corpus_chrf(["a b c d E."], [["a b c d e. f"]]).score
    assert scores.bleu_signature.startswith("nrefs:1|case:mixed|eff:no|tok:13a|smooth:exp")


@pytest.mark.parametrize(
    ("reference", "tokenizer"),
    [
        ("今天的天气非常好", "zh"),
        ("我用 Microsoft Windows 写代码。", "zh"),
        ("東京都知事選挙の結果", "char"),
        ("오늘 날씨가 좋습니다", "char"),
        ("วันนี้อากาศดีมาก", "char"),
        ("Beijing is written 北京 in Chinese.", "13a"),
        ("Сегодня очень хорошая погода", "13a"),
    ],
)
def test_the_references_script_chooses_the_tokenizer(reference, tokenizer):
    hypothesis = reference[:-1] + "x"
    scores = score_translations([hypothesis], [reference])
    assert f"tok:{tokenizer}|" in scores.bleu_signature
    assert (
        scores.bleu == sacrebleu.corpus_bleu([hypothesis], [[reference]], tokenize=tokenizer).score
    )
    assert bleu_per_sentence([reference], [reference]).resample()[0] == pytest.approx(100)


def test_a_tokenizer_that_is_asked_for_is_used():
    texts = ["今天的天气非常好"], ["今天的天气非常坏"]
    assert score_translations(*texts, "13a").bleu == 0 < score_translations(*texts, "zh").bleu
    with pytest.raises(UserError, match="BLEU tokenizer"):
        score_translations(*texts, "flores200")


def resample_bleu(systems, references, resamples=2000, seed=0):
    counts = (bleu_per_sentence(system, references) for system in systems)
    return np.array([dataclasses.replace(c, resamples=resamples).resample(seed) for c in counts])


def test_each_resample_is_the_bleu_of_the_sentences_drawn():
    references, *systems = (made_up_prose(12, seed).splitlines() for seed in range(3))
    systems[0][3] = references[5] = ""
    resampled = resample_bleu(systems, references, resamples=5, seed=4)
    for draw, column in zip(bootstrap_draws(12, 5, 4), resampled.T, strict=True):
        drawn, *others = (np.repeat(texts, draw).tolist() for texts in (references, *systems))
        assert column == pytest.approx([sacrebleu.corpus_bleu(s, [drawn]).score for s in others])


def test_the_paired_bootstrap_agrees_with_sacrebleus_own():
    references, others = (made_up_prose(100, seed).splitlines() for seed in range(2))
    # Each is wrong in more of the same sentences, which only a paired test can make much of.
    systems = [others[:wrong] + references[wrong:] for wrong in (30, 31, 38)]
    named, metrics = list(zip("abc", systems, strict=True)), {"BLEU": sacrebleu.BLEU()}
    results = PairedTest(named, metrics, [references], test_type="bs")()[1]["BLEU"]
    models = [SimpleNamespace(name=name, parameters=0) for name, _ in named]
    scores = [score_translations(system, references) for system in systems]
    ours = rank(models, scores, "bleu", "higher", resample_bleu(systems, references), 100)
    assert [each.verdict for each in ours] == ["best", "cannot tell", "worse"]
    assert results[1].p_value > 0.05 > results[2].p_value
    for own, their in zip(ours, results, strict=True):
        assert own.value == their.score
        assert (own.interval.high - own.interval.low) / 2 == pytest.approx(their.ci, rel=0.1)
