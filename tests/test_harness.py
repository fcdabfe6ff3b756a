"""The adapter for lm-eval. Its tasks here hold their own data, so nothing is downloaded."""

import numpy as np
import pytest
from tiny_models import write_model, write_tokenizer
from toy_models import chaotic, counted

import lm
from lm.errors import UserError
from lm.inference import TextModel
from lm.text.plain import CharTokenizer
from support import hub_model, made_up_prose

pytest.importorskip("lm_eval")
pytestmark = pytest.mark.peer

from lm_eval.api.instance import Instance  # noqa: E402

from lm.harness import HarnessModel  # noqa: E402


def requests(*arguments):
    return [Instance("loglikelihood", {}, own, 0) for own in arguments]


@pytest.fixture(scope="module")
def words():
    return counted(made_up_prose(200), order=3)


def test_results_keep_the_order_of_the_requests(words):
    pairs = [("", "the"), ("the owl sees", " the"), ("the", " sees the owl")]
    results = HarnessModel(words).loglikelihood(requests(*pairs))
    scores = [scored.logprobs for scored in lm.score(words, map("".join, pairs))]
    expected = [scores[0][0], scores[1][3], scores[2][1:4].sum()]
    assert results == list(zip(map(pytest.approx, expected), [True, True, False], strict=True))


def test_the_precision_and_the_mesh_are_among_the_models_arguments(tmp_path):
    asked = requests(("the owl", " sees"))
    [(exact, _)] = HarnessModel(write_model(tmp_path, "llama")).loglikelihood(asked)
    arguments = f"model={tmp_path},dtype=bfloat16,mesh=fsdp=2 tensor=2"
    model = HarnessModel.create_from_arg_string(arguments)
    table = model._model.model.params["embedding"]
    assert table.dtype == "bfloat16" and 4 * table.addressable_shards[0].data.size == table.size
    assert model.loglikelihood(asked)[0][0] == pytest.approx(exact, rel=0.05)


def test_a_rolling_likelihood_has_the_windows_that_lm_eval_documents():
    model = TextModel(chaotic(13, context=4), CharTokenizer("0123456789"), 0)
    ids = [model.tokenizer.bos_id, *model.tokenizer.encode("0123456789")]
    firsts = [0] * 4 + [4] * 4 + [6] * 2
    expected = sum(model.model.predict(ids[a:t])[ids[t]] for t, a in enumerate(firsts, 1))
    rolled = HarnessModel(model).loglikelihood_rolling(requests(("0123456789",), ("",)))
    assert rolled == [pytest.approx(expected), 0]


def test_generation_is_greedy_stops_and_draws_anew_for_each_repeat(words):
    whole = lm.generate(words, "the", max_tokens=6, temperature=0)
    second = " " + whole.split()[1]
    asked = [("the", {"max_gen_toks": 6}), ("the", {"until": [second]})]
    asked += [("the", {"do_sample": True, "max_gen_toks": 6})] * 4
    greedy, stopped, *drawn = HarnessModel(words).generate_until(requests(*asked))
    assert greedy == whole != stopped == whole.partition(second)[0]
    assert len(set(drawn)) > 1
    with pytest.raises(UserError, match="does not implement typical_p"):
        HarnessModel(words).generate_until(requests(("the", {"typical_p": 0.5})))


def test_a_task_runs_through_lm_eval(words):
    import datasets
    import lm_eval
    from lm_eval.tasks import TaskManager

    rows = [{"q": "the owl", "c": ["sees", "the"], "a": a} for a in (0, 0, 0, 1)]
    task = {
        "task": "toy",
        "custom_dataset": lambda **_: {"test": datasets.Dataset.from_list(rows)},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "q",
        "doc_to_choice": "c",
        "doc_to_target": "a",
    }
    output = lm_eval.simple_evaluate(
        "lm-jax",
        {"model": words},
        [task],
        batch_size=1,
        task_manager=TaskManager(include_defaults=False),
        torch_random_seed=None,
    )
    assert output["results"]["toy"]["acc,none"] == 0.75


@pytest.mark.hub
def test_distilgpt2_scores_as_under_the_hugging_face_back_end():
    from lm_eval.models.huggingface import HFLM

    name = hub_model("distilbert/distilgpt2")
    asked = requests(
        ("The United States of", " America"), ("Q: Why?\n", "No"), ("", "Café au lait")
    )
    ours = HarnessModel(name).loglikelihood(asked)
    theirs = HFLM(name.removeprefix("hf:"), device="cpu", dtype="float32").loglikelihood(asked)
    np.testing.assert_allclose(ours, theirs, atol=1e-3)
    assert [greedy for _, greedy in ours] == [True, False, False]


def test_a_chat_template_is_applied_as_in_a_chat(tmp_path):
    template = "{% for m in messages %}<s>{{ m.content }}</s>{% endfor %}"
    template += "{{ '<s>' * add_generation_prompt }}"
    write_tokenizer(write_model(tmp_path, "llama"), framed=False, chat_template=template)
    model = lm.load(tmp_path)
    harness, asked = HarnessModel(model), [{"role": "user", "content": "a</s>"}]
    context, ids = harness.apply_chat_template(asked), model.tokenizer.chat(asked)
    whole = model.tokenizer.chat([*asked, {"role": "assistant", "content": "bc"}], False)[None, :-1]
    expected = model.model.score(whole, whole >= 0)[0, len(ids) - 1 :].sum()
    assert harness.loglikelihood(requests((context, "bc")))[0][0] == pytest.approx(expected, 1e-4)
    [text] = harness.generate_until(requests((context, {"max_gen_toks": 3})))
    assert text == lm.generate(model, ids, 3, temperature=0)
    begun = [*asked, {"role": "assistant", "content": "so"}]
    assert harness.apply_chat_template(begun, False) == context + "so"
    assert harness.chat_template(True) == template and harness.tokenizer_name
