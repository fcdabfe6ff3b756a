"""Preferences: reading them, DPO and its variants, and reward models."""

import json
import signal

import jax
import numpy as np
import pytest
from tiny_models import write_model

import lm
import made_up
from lm.data.batches.preferences import encode_preference, preference_batches
from lm.data.preferences import read_preferences
from lm.data.prompts import Prompt, Prompts
from lm.errors import UserError
from lm.kinds.language_model.rewards import Reward, Sample
from lm.layers import LSTM
from lm.models import Decoder
from lm.storage import read_rows
from lm.tasks import DPO
from lm.text import ByteTokenizer
from lm.training import Checkpoints
from support import call_lm, data_file, resolved

ASKED = {"role": "user", "content": "hi"}
GOOD, BAD = ({"role": "assistant", "content": text} for text in ("yes", "no"))
PAIRS = [
    {"prompt": "the cat", "chosen": " sat down.", "rejected": " sank."},
    {"prompt": "a dog barked at", "chosen": " me", "rejected": " the moon all night"},
    {"prompt": "so", "chosen": " it goes", "rejected": " what"},
]


def write(path, records):
    path.write_text("".join(f"{json.dumps(record)}\n" for record in records))
    return str(path)


def predicted(tokenizer, pair):
    sides = encode_preference(tokenizer, pair)
    return [(tokenizer.decode(ids[~mask]), tokenizer.decode(ids[mask])) for ids, mask in sides]


@pytest.mark.parametrize(
    "record",
    [
        {"prompt": [ASKED], "chosen": [GOOD], "rejected": [BAD]},
        {"chosen": [ASKED, GOOD], "rejected": [ASKED, BAD]},
        {"prompt": "hi", "chosen": [ASKED, GOOD], "rejected": [ASKED, BAD]},
        {"prompt": "hi", "messages": [ASKED, GOOD], "chosen": [GOOD], "rejected": [BAD]},
        {"problem": "hi", "chosen": "yes", "rejected": "no"},
        {"context": [ASKED], "chosen": GOOD, "rejected": BAD},
        {"question": "hi", "system": "", "chosen": "yes", "rejected": "no"},
        {
            "conversations": [{"from": "human", "value": "hi"}],
            "chosen": {"from": "gpt", "value": "yes"},
            "rejected": {"from": "gpt", "value": "no"},
        },
        {"chosen": "\n\nHuman: hi\n\nAssistant: yes", "rejected": "\n\nHuman: hi\n\nAssistant: no"},
        {"prompt": "\n\nHuman: hi\n\nAssistant:", "chosen": " yes", "rejected": " no"},
    ],
)
def test_every_spelling_gives_a_chat_model_the_same_tokens(record, tmp_path):
    [pair] = read_preferences(write(tmp_path / "a.jsonl", [record])).rows
    prompt = "User:\nhi\n\nAssistant:\n"
    tokenizer = lm.text.chat.for_chat(ByteTokenizer())
    assert predicted(tokenizer, pair) == [(prompt, "yes"), (prompt, "no")]


@pytest.mark.parametrize(
    "record",
    [
        {"prompt": "It is", "chosen": "blue", "rejected": "red"},
        {"prompt": "It is", "chosen": "It is blue", "rejected": "It is red"},
        {"chosen": "It is blue", "rejected": "It is red"},
    ],
)
def test_strings_are_joined_and_only_the_responses_are_predicted(record, tmp_path):
    [pair] = read_preferences(write(tmp_path / "a.jsonl", [record])).rows
    assert predicted(ByteTokenizer(), pair) == [("It is", " blue"), ("It is", " red")]


@pytest.mark.parametrize(
    ("records", "cause"),
    [
        ([PAIRS[0], {"prompt": "a", "chosen": "b"}], "line 2 has no rejected"),
        ([{"prompt": "a", "good": "b", "bad": "c"}], "label_field=CHOSEN,REJECTED"),
        ([{"chosen": [ASKED, GOOD], "rejected": [ASKED]}], "line 1: a dialogue does not end"),
        ([{"task": "a", "chosen": [GOOD], "rejected": [BAD]}], "line 1: the responses have no"),
    ],
)
def test_a_broken_record_is_refused(records, cause, tmp_path):
    with pytest.raises(UserError, match=cause):
        read_preferences(write(tmp_path / "a.jsonl", records))


def test_no_part_of_a_prompt_is_lost(tmp_path):
    more, system = {"role": "user", "content": "more"}, {"role": "system", "content": "s"}
    record = {"prompt": [ASKED, GOOD], "chosen": [more, GOOD], "rejected": [more, BAD]}
    [pair] = read_preferences(write(tmp_path / "a.jsonl", [record | {"system_prompt": "s"}])).rows
    assert pair.rejected[:2] == ([system, ASKED, GOOD, more], [BAD])


@pytest.mark.data
def test_the_turns_of_one_dialogue_are_held_out_together():
    test = read_preferences(data_file("hh_helpful/test.jsonl.gz"))
    lines = lm.data.read_records(data_file("hh_helpful/test.jsonl.gz"))
    assert [row.rejected.whole for row in test.rows] == [r.fields["rejected"] for r in lines]
    firsts = (
        {r.chosen.whole.split("Assistant:")[0] for r in part.rows} for part in test.hold_out()
    )
    assert not set.intersection(*firsts)


@pytest.mark.parametrize("settings", [{}, {"mixer": LSTM(), "positions": "none"}])
def test_a_pair_in_one_row_scores_as_its_two_texts_do(settings, tmp_path, monkeypatch):
    monkeypatch.setitem(lm.models.likelihood.MOST_LOGITS, "cpu", 2**14)  # Some stretches are empty.
    tokenizer, data = ByteTokenizer(), read_preferences(write(tmp_path / "a.jsonl", PAIRS))
    task = DPO(Decoder(tokenizer.vocab_size, 36, 8, 1, **settings), stored=0)
    pairs = [encode_preference(tokenizer, row) for row in data.rows]
    batch = preference_batches(pairs, 4, 0, task.shares_prompts, 1).batch(0, 0, np.arange(4))
    params = jax.jit(task.init)(jax.random.key(0), batch)[0]
    found = np.asarray(jax.jit(task.logprobs)(params, batch))[np.argsort(batch.pairs)]
    sides = [side for pair in pairs for side in pair]
    rows, wanted = (lm.data.batches.buckets.pad(part) for part in zip(*sides, strict=True))
    each = lm.models.NeuralLM(task.model, params).score(*rows) * wanted.tokens[:, 1:]
    assert task.shares_prompts == (not settings)
    np.testing.assert_allclose(found, [[0, 0], *each.sum(1).reshape(-1, 2)], rtol=1e-5)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("preferences")
    made_up.write_files(folder, 80, ["preferences.jsonl"])
    write_model(folder / "gpt2", "gpt2")
    return folder


def tiny_config(name, folder, **keys):
    data = {"init": str(folder / "gpt2"), "data.train": str(folder / "preferences.jsonl")}
    short = {"train.steps": 12, "train.log_every": 1, "optimizer.learning_rate": 1e-2}
    return lm.load_config(name, data | short | keys)


@pytest.mark.parametrize("name", ["dpo", "reward"])
def test_a_pair_that_the_model_cannot_hold_is_located(name, folder, tmp_path):
    long = PAIRS[0] | {"chosen": " on and" * 20}
    file = write(tmp_path / "a.jsonl", [*PAIRS, long])
    config = tiny_config(name, folder, **{"data.train": file, "data.valid": file})
    with pytest.raises(UserError, match="line 4: 1 of 4 pairs are longer than 40 tokens"):
        lm.train(config, tmp_path / "run")


@pytest.mark.parametrize(("name", "keys"), [("dpo", {"train.microbatches": 2}), ("dpo:lora", {})])
def test_dpo_starts_at_its_reference_and_keeps_no_copy_of_it(name, keys, folder, tmp_path):
    def stop(row):
        if row["step"] == 1:
            signal.raise_signal(signal.SIGTERM)

    config = tiny_config(name, folder, **keys)
    assert lm.train(config, tmp_path, [stop]).signal
    lm.train(config, tmp_path)
    first, *_, last = read_rows(tmp_path / "metrics.jsonl")
    assert (first["loss"], first["margin"]) == pytest.approx((np.log(2), 0), abs=1e-5)
    assert last["accuracy"] == last["valid_accuracy"] == 1 and last["margin"] > 0.2
    stored = Checkpoints(tmp_path).params(12).get("teacher", {})
    assert [x.shape for x in stored.values()] == ([] if "lora" in name else [(2 * 80,)])
    assert lm.load(tmp_path).parameters == lm.load(folder / "gpt2").parameters
    lm.load_config("finetune", {"init": str(tmp_path)})  # Another stage may follow.


def test_a_language_model_prefers_the_likelier_response(folder, tmp_path):
    model, file = lm.load(folder / "gpt2"), write(tmp_path / "a.jsonl", PAIRS)

    def logprob(pair, side):
        return -lm.evaluate(model, lm.data.Pairs.of([pair["prompt"]], [pair[side]])).nll

    margins = np.array([logprob(pair, "chosen") - logprob(pair, "rejected") for pair in PAIRS])
    found = json.loads(call_lm("eval", f"--model={model.name}", f"--data={file}", "--json").stdout)
    expected = np.mean(margins > 0), margins.mean(), 2 / 3
    assert (found["accuracy"], found["margin"], found["longer"]) == pytest.approx(expected, 1e-4)
    assert lm.compare([model, model], file).measure == "accuracy"
    assert lm.evaluate(model, file, text_field="chosen").perplexity > 1


def test_a_reward_model_learns_and_scores_every_kind_of_input(folder, tmp_path):
    lm.train(tiny_config("reward", folder, **{"train.steps": 30}), run := tmp_path / "run")
    model, file = lm.load(run), folder / "preferences.jsonl"
    assert lm.evaluate(model, file).accuracy == 1

    def predict(records):
        flags = f"--model={run}", f"--input={write(tmp_path / 'in.jsonl', records)}", "--json"
        return [json.loads(line) for line in call_lm("predict", *flags).stdout.splitlines()]

    good, bad = model.score(["a cat", "a cat"], ["is good", "is bad"])
    pair = {"prompt": "a cat", "chosen": "is good", "rejected": "is bad"}
    assert predict([pair]) == [pytest.approx({"chosen": good, "rejected": bad})]
    for record in ({"prompt": "a cat", "response": "is good"}, {"text": "a cat is good"}):
        assert predict([record]) == [pytest.approx({"score": good})]
    assert predict([{"messages": [ASKED, GOOD]}])[0]["score"] == model.score([[ASKED]], ["yes"])[0]
    lines = call_lm("predict", f"--model={run}", "--input=-", input="a cat is bad\n").stdout
    assert lines == f"{bad:.4f}\n"
    long = write(tmp_path / "long.jsonl", [pair, pair | {"prompt": "a cat " * 50}])
    flags = f"--model={run}", f"--data={long}"
    assert "line 2 has" in call_lm("eval", *flags, status=2).stderr
    assert "accuracy" in call_lm("eval", *flags, "--too_long=cut").stdout
    first, second = model.predict([f"{word} {'cat ' * 50}" for word in ("a bad", "a good")], "cut")
    assert first == second
    prompt = Prompt("a cat", {}, "p.jsonl", 1)  # As the reward of reinforcement learning.
    samples = [Sample(prompt, text, [0]) for text in ("is good", "is bad")]
    found = Reward(str(run), [Prompts([prompt], "p.jsonl")])(samples, 0, 1)
    assert found.rewards == pytest.approx([good, bad])


def trl_trainer(name, folder, pairs, **settings):
    """With the gradient of its loss on all the `pairs` in its model."""
    datasets, trl = pytest.importorskip("datasets"), pytest.importorskip("trl")
    from trl.experimental import cpo

    home, more = cpo if name == "CPO" else trl, settings.pop("more", {})
    usual = {"use_cpu": True, "bf16": False, "report_to": [], "gradient_checkpointing": False}
    config = getattr(home, f"{name}Config")(str(folder / "trl"), **usual, **settings)
    data = datasets.Dataset.from_list(pairs)
    trainer = getattr(home, f"{name}Trainer")(str(folder), args=config, train_dataset=data, **more)
    [batch] = trainer.get_train_dataloader()
    loss = trainer.compute_loss(trainer.model, batch)
    loss.backward()
    return trainer.model, loss.item()


def require_same_loss_and_gradient(config, params, model, loss, folder):
    """The peer's gradient is read as if it were weights, which gives it our names and layout."""
    from lm.saved.loading import open_stored

    _, plan = resolved(config, folder / "unused")
    batch = plan.batches.batch(0, 0, np.arange(4))

    def mean(params):
        total, weight = plan.task.loss(params, None, batch, jax.random.key(0))[0]["loss"]
        return total / weight

    ours, gradient = jax.jit(jax.value_and_grad(mean))(params)
    for weight in model.parameters():
        weight.data = weight.grad
    model.save_pretrained(folder)
    expected = jax.tree.map(np.asarray, open_stored(folder).params)
    assert ours == pytest.approx(loss, rel=1e-4)
    largest = max(abs(x).max() for x in jax.tree.leaves(expected))
    for name, wanted in lm.training.trees.named(expected).items():
        found = lm.training.trees.named(gradient)[name]
        np.testing.assert_allclose(found, wanted, atol=1e-4 * largest, err_msg=name)


def write_llama(folder, seed):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    from tokenizers.pre_tokenizers import ByteLevel

    pieces = [*sorted(ByteLevel.alphabet()), "<|endoftext|>", "<pad>"]
    vocabulary = {piece: id for id, piece in enumerate(pieces)}
    transformers.GPT2Tokenizer(vocabulary, [], pad_token="<pad>").save_pretrained(folder)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "vocab_size": 258}
    sizes |= {"num_attention_heads": 2, "initializer_range": 0.1, "pad_token_id": 257}
    config = transformers.LlamaConfig(bos_token_id=256, eos_token_id=256, **sizes)
    torch.manual_seed(seed)
    model = transformers.LlamaForCausalLM(config)
    model.save_pretrained(folder)
    return model


@pytest.mark.peer
@pytest.mark.parametrize("loss", ["dpo", "ipo", "simpo"])
def test_the_loss_and_its_gradient_are_trls(loss, tmp_path):
    policy, file = tmp_path / "policy", write(tmp_path / "a.jsonl", PAIRS)
    write_llama(policy, 0)
    reference = write_llama(tmp_path / "reference", 1)
    if loss == "simpo":
        from transformers import AutoTokenizer

        tokenizer = AutoTokenizer.from_pretrained(policy, bos_token=None)
        settings = {"loss_type": loss, "cpo_alpha": 0, "more": {"processing_class": tokenizer}}
        theirs = trl_trainer("CPO", policy, PAIRS, beta=0.3, **settings)
    else:
        settings = {"loss_type": loss.replace("dpo", "sigmoid"), "more": {"ref_model": reference}}
        theirs = trl_trainer("DPO", policy, PAIRS, beta=0.3, **settings)
    keys = {"init": str(tmp_path / "reference"), "data.train": file, "data.valid": file}
    config = lm.load_config(
        "dpo", keys | {"task.loss": loss, "task.beta": 0.3, "train.batch_size": 4}
    )
    params = lm.load(policy).model.params
    if loss != "simpo":
        lm.train(lm.config.overrides.with_settings(config, {"train.steps": 1}), tmp_path / "run")
        params |= {"teacher": Checkpoints(tmp_path / "run").params(1)["teacher"]}
    require_same_loss_and_gradient(config, params, *theirs, policy)


@pytest.mark.peer
def test_a_reward_model_exports_and_has_trls_loss_and_gradient(tmp_path):
    file, exported = write(tmp_path / "a.jsonl", PAIRS[::2]), tmp_path / "exported"
    keys = {"data.train": file, "data.valid": file, "train.batch_size": 4, "train.steps": 1}
    bert = write_model(tmp_path / "bert", "bert")
    lm.train(lm.load_config("reward", keys | {"init": str(bert)}), tmp_path / "run")
    lm.export(tmp_path / "run", exported)
    model = lm.load(exported)
    ids = [
        {f"{side}_ids": model.tokenizer.framed(p["prompt"] + p[side]).tolist() for side in [*p][1:]}
        for p in PAIRS[::2]
    ]
    config = lm.load_config("reward", keys | {"init": str(exported)})
    require_same_loss_and_gradient(
        config, model.params, *trl_trainer("Reward", exported, ids), exported
    )


def test_a_prompt_under_an_unusual_name_is_not_left_out(tmp_path):
    file, asked = tmp_path / "pairs.jsonl", "What is the capital of Norway?"
    file.write_text(json.dumps({"frage": asked, "chosen": "It is Oslo.", "rejected": "Bergen."}))
    with pytest.raises(UserError, match=r"'frage' holds the prompt.*text_field"):
        read_preferences(file)
    assert read_preferences(file, "frage").rows[0].chosen.prompt == asked
    whole = {"chosen": f"{asked} Oslo.", "rejected": f"{asked} Bergen.", "why": "It is right."}
    file.write_text(json.dumps(whole))
    assert read_preferences(file).rows[0].chosen.prompt.strip() == asked
