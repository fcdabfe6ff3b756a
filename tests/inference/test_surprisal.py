import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from toy_models import constant, counted

import lm
from lm.inference import TextModel, score_words
from lm.text import ByteTokenizer
from support import made_up_prose


@pytest.fixture(scope="module", params=["words", "bpe", "chars", "bytes"])
def model(request):
    return counted(made_up_prose(100), kind=request.param, lowercase=True)


@given(st.lists(st.sampled_from(["The", "owl", " ", "  ", "é", "猫", "garden", ","])).map("".join))
def test_the_words_are_those_typed_and_share_out_all_the_tokens(model, text):
    [scored] = lm.score(model, text)
    words = score_words(model.tokenizer, text, scored)
    assert [word.text for word in words if word.text] == [*text.split(), "</s>"]
    assert [id for word in words for id in word.tokens] == scored.tokens.tolist()
    assert sum(word.logprob for word in words) == pytest.approx(scored.logprob)
    for word in words[:-1]:
        alone = model.tokenizer.decode(model.tokenizer.encode(word.text))
        assert model.tokenizer.decode(word.tokens).strip() == alone


def test_space_counts_towards_the_next_word():
    model, text = TextModel(constant(np.ones(258)), ByteTokenizer(), 0), "ab  é c\t"
    words = score_words(model.tokenizer, text, next(lm.score(model, text)))
    assert [word.surprisal / math.log2(258) for word in words] == pytest.approx([2, 4, 3])
