"""An imported translator's search and attention maps, against those of `transformers`."""

import numpy as np
import pytest
from tiny_models import write_model

import lm
from lm.inference.attention_maps import translator_maps

pytestmark = pytest.mark.peer

SOURCES = ["a dog runs.", "two men", "the old owl"]


@pytest.fixture(scope="module")
def both(tmp_path_factory):
    transformers = pytest.importorskip("transformers")
    folder = write_model(tmp_path_factory.mktemp("t5"), "t5")
    theirs = transformers.AutoModelForSeq2SeqLM.from_pretrained(folder, attn_implementation="eager")
    return lm.load(folder), theirs


def row(ids):
    return pytest.importorskip("torch").tensor(ids[None]).long()


@pytest.mark.parametrize("early", [False, True])
def test_a_summarisers_settings_give_the_same_n_best_lists(both, early):
    ours, theirs = both
    rules = {"length_penalty": 2.0, "no_repeat_ngram_size": 2, "early_stopping": early}
    lists = ours.translate(SOURCES, beams=3, n=3, max_tokens=12, min_tokens=6, **rules)
    rules |= {"num_beams": 3, "num_return_sequences": 3, "max_new_tokens": 12, "min_new_tokens": 6}
    rules |= {"eos_token_id": ours.tokenizer.eos_id, "return_dict_in_generate": True}
    for source, found in zip(SOURCES, lists, strict=True):
        made = theirs.generate(row(ours.format.source(source)), output_scores=True, **rules)
        assert [each.text for each in found] == list(
            map(ours.tokenizer.decode, made.sequences[:, 1:].numpy())
        )
        np.testing.assert_allclose([each.score for each in found], made.sequences_scores, 1e-4)


def test_each_kind_of_map_holds_the_same_weights(both):
    ours, theirs = both
    source, target = row(ours.format.source("two men")), row(ours.format.target("zwei")[:-1])
    expected = theirs(source, decoder_input_ids=target, output_attentions=True)
    maps = translator_maps(ours, "two men", "zwei")
    for kind in ("cross", "encoder", "decoder"):
        layers = [layer[0].detach().numpy() for layer in expected[f"{kind}_attentions"]]
        np.testing.assert_allclose([m.weights for m in maps if m.kind == kind], layers, atol=1e-5)
