import collections

import numpy as np
import pytest

from lm.data import Corpus, tokenize_corpus
from lm.data.batches.masked import MaskedBatches
from lm.text import fit_tokenizer, load_tokenizer
from lm.text.plain import WordTokenizer
from lm.text.wrappers import WithMask
from support import made_up_prose

# No word comes twice, so an id says where in the text it stood.
WORDS = [f"w{i}" for i in range(6000)]
TOKENIZER = WithMask(WordTokenizer(WORDS))


@pytest.fixture(scope="module", params=["lines", "file"])
def batches(request):
    cuts = np.cumsum(np.random.default_rng(0).integers(1, 30, 500))
    text = "\n".join(" ".join(line) for line in np.split(WORDS, cuts))
    store = tokenize_corpus(Corpus.from_text(text, request.param), TOKENIZER)
    return MaskedBatches(store, TOKENIZER, batch_size=8, context=20)


def epoch(batches, number=0, shuffle=0):
    cursors = range(number * len(batches), (number + 1) * len(batches))
    return [batches.batch(c, shuffle, np.arange(batches.rows_in(c, shuffle))) for c in cursors]


def chosen(batches):
    """What each chosen token was shown as."""
    shown = {}
    for batch in batches:
        inputs, real = np.take_along_axis(batch.tokens, batch.places, 1), batch.targets >= 0
        shown |= zip(batch.targets[real].tolist(), inputs[real].tolist(), strict=True)
    return shown


def test_the_targets_restore_every_token_once_within_its_frame(batches):
    seen = []
    for batch in epoch(batches):
        assert batch.tokens.shape[1] <= 20
        for tokens, positions, places, targets in zip(*batch, strict=True):
            tokens[places[targets >= 0]] = targets[targets >= 0]
            first, *text, last = tokens[positions >= 0]
            assert (first, last) == (TOKENIZER.bos_id, TOKENIZER.eos_id)
            assert np.all(np.diff(text) == 1)
            seen += text
    assert sorted(seen) == TOKENIZER.encode(" ".join(WORDS)).tolist()


def test_the_shares_are_15_percent_and_80_10_10(batches):
    fates = collections.Counter()
    for number in range(5):
        for target, shown in chosen(epoch(batches, number)).items():
            assert not {target, shown} - {TOKENIZER.mask_id} & TOKENIZER.special_ids
            fates[
                "mask" if shown == TOKENIZER.mask_id else "same" if shown == target else "other"
            ] += 1
    assert fates.total() / (5 * len(WORDS)) == pytest.approx(0.15, abs=0.003)
    shares = [fates[fate] / fates.total() for fate in ("mask", "other", "same")]
    assert shares == pytest.approx([0.8, 0.1, 0.1], abs=0.02)


def test_masks_are_redrawn_each_epoch_and_shuffle(batches):
    first = chosen(epoch(batches))
    assert first == chosen(epoch(batches))
    for other in (epoch(batches, number=1), epoch(batches, shuffle=1)):
        assert len(first.keys() & chosen(other).keys()) / len(first) == pytest.approx(
            0.15, abs=0.05
        )


def test_a_host_gets_the_rows_of_the_global_batch(batches):
    whole, rows = batches.batch(3, 1, np.arange(batches.rows_in(3, 1))), np.array([2, 5])
    for part, of_whole in zip(batches.batch(3, 1, rows), whole, strict=True):
        np.testing.assert_array_equal(part, of_whole[rows])


@pytest.mark.parametrize("kind", ["bytes", "words", "bpe"])
def test_the_mask_token_is_saved_and_no_text_spells_it(tmp_path, kind):
    text = made_up_prose(50)
    inner = fit_tokenizer([text], len(text), kind)
    WithMask(inner).save(tmp_path)
    loaded = load_tokenizer(tmp_path)
    assert (loaded.mask_id, loaded.vocab_size) == (inner.vocab_size, inner.vocab_size + 1)
    assert loaded.digest == WithMask(inner).digest != inner.digest
    sample = "the <mask> [MASK] owl"
    np.testing.assert_array_equal(loaded.encode(sample), inner.encode(sample))
