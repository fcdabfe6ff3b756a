"""Continuations, choice and prompting, against sums worked out token by token."""

import collections
import logging

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from toy_models import Rule, chaotic, constant, counted

import lm
from lm.data import Question
from lm.data.batches.buckets import tight_batches
from lm.errors import UserError
from lm.inference import (
    Decoding,
    Reasoning,
    TextModel,
    choice_accuracy,
    choose_by_vote,
    score_continuations,
    with_examples,
)
from lm.inference.continuations import score_endings
from lm.text import ByteTokenizer
from lm.text.plain import CharTokenizer, WordTokenizer
from lm.text.tokenizer import Continuation
from support import made_up_prose


@pytest.fixture(scope="module")
def subwords():
    return counted(made_up_prose(300), order=3, kind="bpe")


def letters(context=None, split="file"):
    return TextModel(chaotic(7, context), CharTokenizer("abc "), 0, split)


def by_hand(rule, ids, given):
    rows = [rule.predict(ids[:t]) for t in range(given, len(ids))]
    pairs = list(zip(rows, ids[given:], strict=True))
    return sum(row[id] for row, id in pairs), all(row.argmax() == id for row, id in pairs)


@given(st.lists(st.tuples(st.text("abc", max_size=5), st.text("abc ", max_size=2)), min_size=1))
def test_a_continuation_scores_as_its_tokens_do_one_by_one(pairs):
    model = letters()
    for (context, text), result in zip(pairs, score_continuations(model, pairs), strict=True):
        ids = [model.tokenizer.bos_id, *model.tokenizer.encode(context + text)]
        logprob, greedy = by_hand(model.model, ids, 1 + len(context))
        assert result == (pytest.approx(logprob), len(text), greedy)


def test_a_network_scores_endings_as_the_plain_protocol_does():
    import jax

    from lm.layers import LSTM
    from lm.models import Decoder, NeuralLM

    decoder = Decoder(3, context=12, width=8, layers=1, mixer=LSTM(8), mlp=None)
    blank = np.zeros((1, 2), np.int32)
    network = NeuralLM(decoder, jax.jit(decoder.init)(jax.random.key(0), blank, blank)["params"])

    class Plain:
        vocab_size, context = 3, 12
        score, start, step = network.score, network.start, network.step

    rng = np.random.default_rng(0)
    lengths = [2, 13, 14, 20, *rng.integers(4, 13, 28)]  # Some are too long for the context.
    endings = [Continuation(rng.integers(3, size=n), max(n - 1 - n % 3, 1)) for n in lengths]
    fast, plain = (score_endings(model, endings, greedy=True) for model in (network, Plain()))
    assert [r.logprob for r in fast] == pytest.approx([r.logprob for r in plain], abs=1e-4)
    assert [r[1:] for r in fast] == [r[1:] for r in plain]
    assert {r.greedy for r in fast} == {True, False}


def test_batches_hold_each_row_once_in_few_shapes_with_little_padding():
    lengths = np.random.default_rng(0).gamma(20, 4, 5000).astype(int).tolist()
    batches = list(tight_batches(lengths, 2048))
    assert sorted(index for indices, _, _ in batches for index in indices) == list(range(5000))
    assert all(len(own) <= rows and lengths[own[0]] <= width for own, rows, width in batches)
    assert sum(rows * width for _, rows, width in batches) < 1.1 * sum(lengths)
    assert len({batch[1:] for batch in batches}) <= 16
    assert list(tight_batches([3, 5], 2048)) == [([1, 0], 2, 5)]


@given(st.integers(1, 24))
def test_wherever_the_join_falls_choices_differ_as_their_whole_texts_do(subwords, cut):
    first, second = "the old baker follows the garden", "the old baker follows the ship"
    question = Question(first[:cut], [first[cut:], second[cut:]])
    [choice] = lm.choose(subwords, [question], separator="")
    wholes = [scored.logprobs[:-1].sum() for scored in lm.score(subwords, [first, second])]
    assert np.diff(choice.scores["logprob"]) == pytest.approx(np.diff(wholes))


def test_a_token_that_straddles_one_join_moves_the_start_of_every_choice(subwords):
    tokenizer = subwords.tokenizer
    joined, apart = tokenizer.continuations("the ga", ["rden", " owl"])
    assert joined.ids[1:].tolist() == tokenizer.encode("the garden").tolist()
    assert tokenizer.decode(joined.ids[joined.given :]) == " garden"
    assert tokenizer.decode(apart.ids[apart.given :]) == " ga owl"


def test_one_space_joins_a_context_and_a_choice_wherever_it_is_typed(subwords):
    questions = [
        Question(context, [space + "owl", space + "lamp"])
        for context, space in [("the", ""), ("the ", ""), ("the", " ")]
    ]
    first, *others = (choice.scores["logprob"] for choice in lm.choose(subwords, questions))
    assert others == [first, first]


@pytest.mark.parametrize("split", ["file", "lines"])
def test_choices_with_no_context_score_as_lines_do(split):
    model, texts = letters(4, split), ["ab", "a longer one"]
    [choice] = lm.choose(model, [Question("", texts)], long_prompt="refuse")
    assert choice.scores["logprob"] == pytest.approx([s.logprob for s in lm.score(model, texts)])


def test_each_measure_can_pick_its_own_choice():
    model = TextModel(constant([0, 0, 0, 0.5, 0.3, 0.2]), WordTokenizer(["a", "b", "long"]), 0)
    questions = [Question("a", ["b", "a a", "long"], answer=1)]
    picks = [lm.choose(model, questions, by)[0] for by in ("logprob", "per_token", "per_character")]
    assert [pick.index for pick in picks] == [0, 1, 2]
    assert picks[0].scores["per_character"] == pytest.approx(np.log([0.3, 0.25, 0.2]) / [1, 3, 4])
    assert choice_accuracy(picks[:1]).by_measure == {
        "logprob": 0,
        "per_token": 1,
        "per_character": 0,
    }


def test_a_tie_earns_chance_and_not_the_first_place():
    model = counted("a a b\n")
    pairs = [Question("", ["x", "y"], 0), Question("", ["a", "x"], 0), Question("", ["a", "b"])]
    assert choice_accuracy(lm.choose(model, pairs))[:4] == (2, 0.75, pytest.approx(0.25), 1)


def test_a_long_context_is_refused_unless_it_is_a_benchmarks(caplog):
    model, questions = letters(4), [Question("abcabc", ["a", "b"], 0, place="q.jsonl, line 7")]
    with caplog.at_level(logging.WARNING):
        [choice] = lm.choose(model, questions)
    assert "q.jsonl, line 7 has 8 tokens" in caplog.text
    kept = model.tokenizer.encode("abc a")
    assert choice.scores["logprob"][0] == pytest.approx(by_hand(model.model, kept, 3)[0])
    with pytest.raises(UserError, match="line 7 has 8 tokens"):
        lm.choose(model, questions, long_prompt="refuse")
    unanswered = [Question("abcabc", ["a", "b"])]
    assert lm.choose(model, unanswered, long_prompt="cut")[0].scores == choice.scores
    for call in (
        lambda: lm.choose(model, unanswered),
        lambda: choose_by_vote(model, unanswered, Reasoning()),
        lambda: score_continuations(model, [("abcabc", " a")]),
    ):
        with pytest.raises(UserError, match="--long_prompt=cut"):
            call()


def test_a_choice_that_has_no_tokens_is_refused():
    with pytest.raises(UserError, match="no tokens"):
        lm.choose(counted("a b\n"), [Question("a", ["b", " "])])


def test_examples_are_balanced_seeded_and_never_the_question_itself():
    pool = [Question(f"q{n}:", ["no", "yes"], int(n < 3)) for n in range(20)]
    prompted = with_examples(pool, pool, shots=4)
    for question, asked in zip(pool, prompted, strict=True):
        *shown, last = asked.context.split("\n\n")
        assert last == question.context and not any(text.startswith(last) for text in shown)
        assert set(shown) <= {f"{e.context} {e.choices[e.answer]}" for e in pool}
    counts = collections.Counter(
        with_examples([Question("q", ["a", "b"])], pool, 4)[0].context.split()
    )
    assert counts["no"] == counts["yes"] == 2
    assert prompted == with_examples(pool, pool, 4) != with_examples(pool, pool, 4, seed=1)
    with pytest.raises(UserError, match="Only 19 examples"):
        with_examples(pool, pool, 20)


def test_a_worked_example_shows_its_reasoning():
    reasoning, question = Reasoning(opening="Hm.", closing="So"), Question("2+2?", ["4", "5"])
    [asked] = with_examples(
        [question], [Question("1+1?", ["1", "2"], 1, "Count.")], 1, 0, " ", reasoning
    )
    assert asked.context == "1+1? Hm. Count. So 2\n\n2+2?"
    with pytest.raises(UserError, match="reasoning"):
        with_examples([question], [Question("1+1?", ["1", "2"], 1)], 1, reasoning=reasoning)


def test_each_chain_of_thought_votes_for_what_it_leads_to():
    def logits(history):
        """After `?` it thinks `a` or `b`, and after `=` it repeats its thought."""
        text, values = bytes(history[1:]).decode(), np.full(258, -30.0)
        if text.endswith("?"):
            values[[ord("a"), ord("b")]] = np.log([0.2, 0.8])
        else:
            values[ord({"=": " ", " ": text[-4:][:1]}.get(text[-1:], "\n"))] = 0
        return values

    model = TextModel(Rule(logits, 258), ByteTokenizer(), 0)
    reasoning = Reasoning(Decoding(max_tokens=5, n=30), opening="?", closing="=")
    [choice] = choose_by_vote(model, [Question("q", ["a", "b"], 1)], reasoning)
    thoughts = collections.Counter(choice.reasonings)
    assert choice.scores["votes"] == [thoughts["a"], thoughts["b"]]
    assert 0 < thoughts["a"] == 30 - thoughts["b"] < 15
    assert choice.index == choice_accuracy([choice]).accuracy == 1
