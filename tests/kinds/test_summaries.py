"""Which models give ROUGE, and the search that a summariser starts from."""

import json

import numpy as np
from tiny_models import write_model

import lm
from lm.kinds.translator.summaries import search_for
from lm.metrics import score_summaries
from support import call_lm

THEIRS = {"num_beams": 2, "min_length": 5, "max_length": 9, "no_repeat_ngram_size": 2}
OURS = {"beams": 2, "min_tokens": 4, "max_tokens": 8, "no_repeat_ngram_size": 2}


def test_a_published_summariser_has_its_own_search_and_keeps_it(tmp_path):
    plain = write_model(tmp_path / "plain", "t5")
    own = write_model(tmp_path / "own", "t5", task_specific_params={"summarization": THEIRS})
    lm.export(own, tmp_path / "out")
    model, sources = lm.load(tmp_path / "out"), ["a dog runs."]
    assert list(model.metrics) == ["rouge1", "rouge2", "rougeL"]
    assert model.translate(sources) == lm.load(plain).translate(sources, **OURS)

    [summary] = model.predict(sources, max_tokens=8)
    data = tmp_path / "pairs.jsonl"
    data.write_text(json.dumps({"article": sources[0], "summary": f"{summary} or so"}))
    flags = [f"--{name}={value}" for name, value in OURS.items()]
    expected = score_summaries([summary], [f"{summary} or so"]).rouge1
    for given in [f"--model={own}"], [f"--model={plain}", "--rouge_tokenizer=auto", *flags]:
        scores = json.loads(call_lm("eval", *given, f"--data={data}", "--json").stdout)
        assert scores["rouge1"] == expected > 0


def test_only_what_the_references_do_not_do_is_ruled_out():
    assert search_for([np.arange(9)]) == {"no_repeat_ngram_size": 3, "max_tokens": 18}
    assert search_for([np.array([1, 2, 3, 1, 2, 3])])["no_repeat_ngram_size"] == 4


def test_the_pretrained_variant_tunes_with_the_usual_rate(tmp_path):
    config = lm.load_config("summarize:pretrained", {"init": str(write_model(tmp_path, "t5"))})
    assert (config.optimizer.name, config.problem.too_long) == ("adamw", "cut")
