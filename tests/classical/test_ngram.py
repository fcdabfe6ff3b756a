import subprocess
import sys

import numpy as np
import pytest

from lm.classical import NGram
from lm.classical.smoothing import SMOOTHINGS
from lm.errors import UserError
from support import ROOT, made_up_prose

PROSE = made_up_prose(60)


@pytest.mark.parametrize("order", [1, 2, 4])
@pytest.mark.parametrize("smoothing", SMOOTHINGS)
def test_score_equals_what_start_and_step_give(fit, smoothing, order):
    model, tokenizer = fit(PROSE, order=order, smoothing=smoothing)
    rows = tokenizer.encode(made_up_prose(20, seed=1))[:36].reshape(3, 12)
    rows[0, 0] = tokenizer.bos_id  # The others begin in the middle of a document.
    scores = model.score(rows, np.ones(rows.shape, bool))

    batch, lengths = np.arange(3), np.array([1, 2, 5])
    mask = np.arange(12) < lengths[:, None]
    log_probs, state = model.start(np.where(mask, rows, -1), mask, capacity=12)
    for _ in range(7):
        tokens = rows[batch, lengths]
        np.testing.assert_array_equal(log_probs[batch, tokens], scores[batch, lengths - 1])
        # Beam search reorders the rows of the state.
        backwards = model.step(state[::-1], tokens[::-1])
        log_probs, state = (part[::-1] for part in backwards)
        lengths += 1


def test_padding_scores_zero_and_changes_nothing(fit, score):
    model, tokenizer = fit(PROSE)
    row = [tokenizer.bos_id, *tokenizer.encode("the owl"), tokenizer.eos_id, -1, 10**6]
    scores = model.score([row, row], np.arange(6) < np.array([[4], [0]]))
    assert scores.tolist() == [[*score(model, tokenizer, "the owl"), 0, 0], [0] * 5]


def test_a_token_outside_the_vocabulary_is_refused(fit):
    model, _ = fit(PROSE)
    with pytest.raises(UserError, match="own tokenizer"):
        model.score([[1, model.vocab_size]], [[True, True]])


def test_parameters_are_the_probabilities_and_the_weights(fit):
    model, _ = fit("a b", order=2)
    unigrams, bigrams = ["<unk>", "<s>", "</s>", "a", "b"], ["<s> a", "a b", "b </s>"]
    assert model.parameters == 2 * len(unigrams) + len(bigrams)


def test_a_saved_model_is_the_same_one(fit, score, tmp_path):
    model, tokenizer = fit(PROSE, order=12)
    model.save(tmp_path / "my modèle")
    loaded = NGram.load(tmp_path / "my modèle")
    assert (loaded.order, loaded.parameters) == (12, model.parameters)
    np.testing.assert_array_equal(score(loaded, tokenizer, PROSE), score(model, tokenizer, PROSE))


@pytest.mark.parametrize("file", ["ngram.npz", "ngram.json"])
@pytest.mark.parametrize("damage", ["flipped bit", "cut off"])
def test_damage_is_noticed(fit, tmp_path, file, damage):
    fit(PROSE)[0].save(tmp_path)
    content = bytearray((tmp_path / file).read_bytes())
    content[len(content) // 2] ^= 1
    (tmp_path / file).write_bytes(content[:50] if damage == "cut off" else content)
    with pytest.raises(UserError, match="damaged"):
        NGram.load(tmp_path)


def test_a_newer_format_is_refused(tmp_path):
    (tmp_path / "ngram.json").write_text('{"format": 99}')
    with pytest.raises(UserError, match="Upgrade lm"):
        NGram.load(tmp_path)


def test_counting_does_not_import_jax():
    script = "import sys, lm.classical; sys.exit('jax' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script], cwd=ROOT).returncode == 0
