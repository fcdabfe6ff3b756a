"""SQuAD's exact match and F1, and ROUGE."""

import numpy as np
import pytest

from lm.metrics import score_answers, score_summaries
from support import made_up_prose


def test_answers_are_normalised_and_meet_their_best_reference():
    cases = [
        ("The  Eiffel Tower!", ["Paris", "eiffel tower"], 1, 1),
        ("tower of of London", ["the tower of Pisa"], 0, 4 / 7),
        ("", [], 1, 1),
        ("Paris", [], 0, 0),
        ("", ["Paris", "."], 0, 0),
    ]
    for answer, references, exact, f1 in cases:
        scores = score_answers([answer], [references])
        assert (scores.exact_match, scores.f1) == pytest.approx((exact, f1))


@pytest.mark.parametrize("tokenizer", ["auto", "stemmed", "unicode"])
def test_rouge_of_english_is_that_of_rouge_score(tokenizer):
    from rouge_score.rouge_scorer import RougeScorer

    lines = "".join(made_up_prose(58)).splitlines()
    summaries, references = [*lines[:29], "", "Owls_ran: 3.5"], [*lines[29:], "x", "owl ran 3 5"]
    names, ours = ["rouge1", "rouge2", "rougeL"], score_summaries(summaries, references, tokenizer)
    theirs = list(map(RougeScorer(names, tokenizer == "stemmed").score, references, summaries))
    for name in names:
        assert getattr(ours, name) == pytest.approx(np.mean([s[name].fmeasure for s in theirs]))


@pytest.mark.parametrize(
    ("summary", "reference"),
    [
        ("東京は晴。", "東京は雨"),
        ("Кот спит на полу", "кот спит на диване."),
        ("बिल्ली घर में है", "बिल्ली घर में था"),
        ("der Hund ist schon", "Der Hund ist schön"),
        ("กินขาว", "กินขาด"),
    ],
)
def test_other_scripts_have_words(summary, reference):
    scores, n = score_summaries([summary], [reference]), 5 if "ก" in summary else 4
    expected = (n - 1) / n, (n - 2) / (n - 1), (n - 1) / n
    assert (scores.rouge1, scores.rouge2, scores.rougeL) == pytest.approx(expected)
