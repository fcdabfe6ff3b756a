"""Each token's characters, under tokenizers that drop case, accents or whole words."""

import numpy as np
import pytest

from lm.text import ByteTokenizer, fit_tokenizer
from lm.text.offsets import Locator
from support import made_up_prose

TEXT = "  The owl's\r\n\tcafé (İzmir-Straße),  東京都 ☃ sees\xa0a ﬁne ship…"


def spelt(tokenizer, text):
    return [text[start:end] for start, end in Locator(tokenizer)(text).spans]


def test_bytes_have_the_span_of_their_character():
    text = "a é東 ☃."
    assert spelt(ByteTokenizer(), text) == [c.strip() for c in text for _ in c.encode()]


@pytest.mark.parametrize("kind", ["bpe", "chars", "words", "terms"])
@pytest.mark.parametrize("lowercase", [False, True])
def test_the_spans_are_in_order_and_cover_the_text(kind, lowercase):
    prose = "".join(made_up_prose(100))
    tokenizer = fit_tokenizer([prose], len(prose), kind=kind, lowercase=lowercase)
    ids, spans = Locator(tokenizer)(TEXT)
    assert ids.tolist() == tokenizer.encode(TEXT).tolist()
    assert (np.diff(spans[:, 0]) >= 0).all()
    covered = {index for start, end in spans for index in range(start, end)}
    assert covered >= {index for index, c in enumerate(TEXT) if not c.isspace()}


def test_unknown_terms_keep_their_own_places():
    tokenizer = fit_tokenizer(["a , -"], 5, kind="terms")
    expected = ["Xavier", "a", "Aa", "-", "Yves", ",", "東", "京", "a"]
    assert spelt(tokenizer, "Xavier a Aa-Yves, 東京 a") == expected
