import functools

import pytest
from hypothesis import given
from hypothesis import strategies as st
from toy_models import counted

import lm
from lm.errors import UserError
from lm.inference import Correcting
from lm.text.spelling import WORD, Lexicon, edit_distance, single_edits
from support import made_up_prose

WORDS = st.text("abcé", min_size=1, max_size=5)


@functools.cache
def model_of(kind):
    return counted(made_up_prose(400), order=6 if kind in ("chars", "bytes") else 3, kind=kind)


@functools.cache
def distance(a, b):
    if not a or not b:
        return len(a + b)
    ways = [distance(a[1:], b) + 1, distance(a, b[1:]) + 1, distance(a[1:], b[1:]) + (a[0] != b[0])]
    return min(ways + ([distance(a[2:], b[2:]) + 1] if a[1:] and a[1::-1] == b[:2] else []))


@given(WORDS, st.lists(WORDS, min_size=10), st.integers(1, 2))
def test_near_words_are_those_of_the_recursive_definition(word, others, most):
    distances = {other: distance(word, other) for other in others}
    assert {other: edit_distance(word, other) for other in others} == distances
    assert Lexicon(others).near(word, most) == {w: n for w, n in distances.items() if 0 < n <= most}
    edited = single_edits(word, "abcé")
    assert {distance(word, other) for other in edited} == {1}
    assert edited >= {other for other, edits in distances.items() if edits == 1}


def test_what_counts_as_a_word():
    text = "'Don't,' <unk> 2nd a_b well-made cafe\u0301 Привет"
    assert WORD.findall(text) == ["Don't", "well", "made", "cafe\u0301", "Привет"]


@pytest.mark.parametrize("kind", ["words", "bpe", "chars", "bytes"])
def test_errors_are_mended_and_sound_sentences_are_left(kind):
    sound = made_up_prose(5, seed=1).splitlines()
    wrong = ["the old bakre follows the ship .", "the quiet rivr wakes the smoll garden ."]
    results = list(lm.correct(model_of(kind), [*wrong, "", " 12 ", *sound]))
    mended = ["the old baker follows the ship .", "the quiet river wakes the small garden ."]
    assert [result.corrected for result in results] == [*mended, "", " 12 ", *sound]
    assert [(m.word, wrong[1][m.start : m.end]) for m in results[1].marks] == [
        ("rivr",) * 2,
        ("smoll",) * 2,
    ]


def test_suggestions_are_ranked_by_the_whole_sentence():
    # By its left alone `cat` would win, three to one.
    model = counted("the cat purrs\n" * 300 + "the car starts\n" * 100 + "a cax\n")
    [result] = lm.correct(model, "the cax starts")
    [mark] = result.marks
    assert [suggestion.word for suggestion in mark.suggestions] == ["car", "cat"]
    own, *others = (s.logprob for s in lm.score(model, [f"the ca{c} starts" for c in "xrt"]))
    assert [s.gain for s in mark.suggestions] == pytest.approx([other - own for other in others])
    dearer = Correcting(edit_cost=mark.suggestions[0].gain + 0.1)
    assert not next(lm.correct(model, "the cax starts", dearer)).marks


def test_a_stray_word_is_replaced_however_it_is_spelt():
    model = counted("we all drink hot tea at noon\n" * 200 + "we all drink at noon\n" * 200)
    [result] = lm.correct(model, "we all drink hot drink at noon")
    assert result.corrected == "we all drink hot tea at noon"


def test_case_and_punctuation_are_kept():
    model = counted('"Garden," she said. "GARDEN!"\n' * 200, order=6, kind="chars")
    [result] = lm.correct(model, '"Gadren," she said. "GARDN!"')
    assert result.corrected == '"Garden," she said. "GARDEN!"'


def test_a_word_list_reaches_two_edits_for_a_model_of_characters():
    model, text = model_of("chars"), "the owl sees the gadn ."
    cheap = Correcting(edit_cost=2)
    [alone], [helped] = (lm.correct(model, text, cheap, words) for words in ((), ["garden"]))
    assert alone.corrected != helped.corrected == "the owl sees the garden ."


def test_a_long_line_is_read_by_sentences_and_its_marks_keep_their_places():
    sound = "  " + made_up_prose(20, seed=2).replace("\n", "  ")
    [result] = lm.correct(model_of("words"), f"{sound}the owl sees the gardn . ")
    assert result.corrected == f"{sound}the owl sees the garden . "


@pytest.mark.parametrize("bad", [{"edit_cost": -1}, {"tries": float("nan")}, {"suggestions": 0}])
def test_settings_out_of_range_are_refused(bad):
    with pytest.raises(UserError, match=next(iter(bad))):
        Correcting(**bad)
