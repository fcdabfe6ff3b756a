"""Chat tuning: what is read, what is learned, and what a tuned model says."""

import dataclasses
import importlib.resources
import json

import jax
import numpy as np
import pytest
from tiny_models import write_model, write_tokenizer

import lm
from lm.data.batches.responses import cut_chat, packed_batches
from lm.data.chats import holds_chats, read_chats
from lm.errors import UserError
from lm.experiment.run import read_data, resolve
from lm.inference import Chat, Decoding
from lm.models import NeuralLM
from lm.models.likelihood import MOST_LOGITS
from lm.saved.directory import RunDirectory
from lm.text import ByteTokenizer
from lm.text.chat import DEFAULT_TEMPLATE, ChatTokens, encode_chat, for_chat
from lm.text.definitions import add_special_tokens, to_text
from lm.text.imported import ImportedTokenizer
from support import call_lm

BYTES = ByteTokenizer()
TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role[0] }}\n{{ m.content }}</s>\n{% endfor %}"
    "{% if add_generation_prompt %}<s>a\n{% endif %}"
)
CALL = {"type": "function", "function": {"name": "add", "arguments": {"x": "one"}}}
TOOLS = [{"type": "function", "function": {"name": "add", "description": "Adds."}}]


def turns(*texts, system=None):
    roles = ["system"] * bool(system) + ["user", "assistant"] * len(texts)
    texts = [system] * bool(system) + list(texts)
    return [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]


def write(file, records):
    file.write_text("".join(json.dumps(record) + "\n" for record in records))
    return file


def learned(tokenizer, chat):
    """The text of each stretch that is predicted, with its special tokens."""
    edges = np.flatnonzero(np.diff(chat.mask, prepend=False, append=False)).reshape(-1, 2)
    pieces = ("".join(map(tokenizer.piece, chat.ids[slice(*edge)])) for edge in edges)
    return [text.replace("<U+000A>", "\n").replace("\u2581", " ") for text in pieces]


def with_specials(template, *specials):
    """Bytes, and special tokens of which the first ends a text."""
    from lm.pretrained.vocabularies import portable

    definition = json.loads(portable(BYTES, causal=True).definition)
    add_special_tokens(definition, list(specials))
    size, end = 258 + len(specials), 258 if specials else 257
    roles = {"bos_token": "<s>", "eos_token": specials[0] if specials else "</s>"}
    return ImportedTokenizer(to_text(definition), size, 256, [end], roles, template)


SHARED = [{"from": "human", "value": "a b"}, {"from": "gpt", "value": "c"}]
PARTS = [{"type": "text", "text": "a "}, {"type": "text", "text": "b"}]


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ({"prompt": "x", "messages": turns("a", "b", "c", "d")}, turns("a", "b", "c", "d")),
        ({"conversations": SHARED, "system": "s"}, turns("a b", "c", system="s")),
        ({"messages": json.dumps(turns(PARTS, "c"))}, turns("a b", "c")),
        ({"instruction": "a", "input": "b", "output": "c", "text": "x"}, turns("a\n\nb", "c")),
        ({"instruction": "a", "context": "", "response": "c", "category": "x"}, turns("a", "c")),
        ({"instruction": "c", "output": "d", "history": [["a", "b"]]}, turns("a", "b", "c", "d")),
        ({"prompt": turns("a"), "completion": turns("a", "b")[1:]}, turns("a", "b")),
        ({"prompt": turns("a"), "completion": turns("a", "b")}, turns("a", "b")),
        ({"messages": turns("a"), "response": "b"}, turns("a", "b")),
        ({"messages": turns("a", "b"), "response": "b"}, turns("a", "b")),
        ({"messages": repr(turns("a", "b"))}, turns("a", "b")),
        ({"instruction": "a", "output": '{"from": "Oslo"}'}, turns("a", '{"from": "Oslo"}')),
        ({"instruction": "a", "output": '{"role": "user"}'}, turns("a", '{"role": "user"}')),
        ({"system": "s", "prompt": "a", "response": "b"}, turns("a", "b", system="s")),
        ({"system_prompt": "s", "question": "a", "response": "b"}, turns("a", "b", system="s")),
    ],
)
def test_chats_are_read_as_they_are_published(tmp_path, record, expected, caplog):
    file = write(tmp_path / "chats.jsonl", [record])
    assert holds_chats(file) and read_chats(file).rows[0].messages == expected
    assert not caplog.text


@pytest.mark.parametrize(
    ("messages", "said"),
    [
        ([{"role": "narrator", "content": "a"}], "line 2.*message 1: the role 'narrator'"),
        ([{"role": "user"}], "line 2.*has no content"),
        (turns([{"type": "image"}], "a"), "line 2.*type 'image'"),
        ("hello", "line 2.*no list of messages"),
        (None, "line 2.*is missing"),
    ],
)
def test_a_broken_chat_is_located(tmp_path, messages, said):
    file = write(tmp_path / "chats.jsonl", [{"messages": turns("a", "b")}, {"messages": messages}])
    with pytest.raises(UserError, match=said):
        read_chats(file)


def test_any_tokenizer_gets_a_template_and_text_cannot_end_a_turn():
    called = {"role": "assistant", "content": "", "tool_calls": [CALL]}
    messages = [*turns("a</s>", "b</s>", "c"), called, {"role": "tool", "content": "2"}]
    chat = encode_chat(BYTES, [*messages, *turns("", "d")[1:]], tools=TOOLS)
    call = f"<tool_call>{json.dumps(CALL['function'])}</tool_call>"
    assert learned(BYTES, chat) == ["b</s></s>", f"{call}</s>", "d</s>"]
    assert np.sum(chat.ids == BYTES.eos_id) == 3 and "Adds." in BYTES.decode(chat.ids)
    assert learned(BYTES, encode_chat(BYTES, turns("a", "b", "c", "d"), given=3)) == ["d</s>"]
    assert for_chat(BYTES).digest == BYTES.digest
    with pytest.raises(UserError, match="no tool calls"):
        encode_chat(with_specials(TEMPLATE), messages)


def test_a_turn_ends_where_the_template_ends_it_though_the_model_does_not_say_so():
    tokenizer = with_specials(TEMPLATE.replace("</s>", "<end>"), "<stop>", "<end>")
    assert for_chat(tokenizer).stop_ids == (258, 259)
    assert learned(tokenizer, encode_chat(tokenizer, turns(*"abcd"))) == ["b<end>", "d<end>"]


@pytest.mark.peer
@pytest.mark.parametrize(
    ("name", "specials", "around"),
    [
        ("smollm2", "<|im_end|> <|im_start|>", ("", "")),
        ("qwen2_5", "<|im_end|> <|im_start|>", ("", "")),
        ("qwen3", "<|im_end|> <|im_start|>", ("", "<think>\n\n</think>\n\n")),
        ("llama3_1", "<|eot_id|> <|start_header_id|> <|end_header_id|>", ("", "")),
        ("gemma3", "<end_of_turn> <start_of_turn>", ("", "")),
        ("phi3", "<|end|> <|user|> <|assistant|> <|system|>", ("", "")),
        ("mistral_7b_v0_3", "<eos> [INST] [/INST]", (" ", " ")),  # It moves the system's message.
    ],
)
def test_published_templates_give_the_ids_of_transformers(tmp_path, name, specials, around):
    transformers = pytest.importorskip("transformers")
    pytest.importorskip("trl")
    template = (importlib.resources.files("trl") / f"chat_templates/{name}.jinja").read_text()
    tokenizer, end = with_specials(template, *specials.split()), specials.split()[0]
    (tmp_path / "tokenizer.json").write_text(tokenizer.definition)
    theirs = transformers.PreTrainedTokenizerFast(
        tokenizer_file=str(tmp_path / "tokenizer.json"), chat_template=template, **tokenizer.roles
    )
    messages = turns("Hi.", "Yes?", "Yes?", "No.", system="Be brief.")
    chat = encode_chat(tokenizer, messages)
    assert chat.ids.tolist() == theirs.apply_chat_template(messages)["input_ids"]
    assert learned(tokenizer, chat) == [f"{around[0]}Yes?{end}", f"{around[1]}No.{end}"]
    if name in ("qwen2_5", "qwen3", "llama3_1"):
        called = {"role": "assistant", "content": "", "tool_calls": [CALL]}
        messages[2:2] = [called, {"role": "tool", "content": "two"}]
        chat = encode_chat(tokenizer, messages, tools=TOOLS)
        assert chat.ids.tolist() == theirs.apply_chat_template(messages, TOOLS)["input_ids"]
        call, *replies = learned(tokenizer, chat)
        assert '"add"' in call and call.endswith(end) and "two" not in call
        assert replies == [f"Yes?{end}", f"{around[1]}No.{end}"]


def test_packing_keeps_each_chat_whole_and_gives_long_ones_small_batches():
    sizes = [*np.random.default_rng(0).integers(1, 17, 60), 30, 70]
    chats = [ChatTokens(np.full(n + 1, id), np.arange(n + 1) >= n) for id, n in enumerate(sizes)]
    batches, found, room = packed_batches(chats, 4, 16), {}, 0
    for cursor in range(len(batches)):
        batch = batches.batch(cursor, 0, np.arange(batches.rows_in(cursor, 0)))
        assert batch.inputs.size <= 70
        room += batch.inputs[batch.positions[:, 0] == 0].size
        for id in batch.targets[batch.targets >= 0]:
            found[id] = batch.positions[(batch.inputs == id) & (batch.positions >= 0)].tolist()
    assert found == {id: list(range(size)) for id, size in enumerate(sizes)}
    assert sum(sizes) > 0.9 * room


def test_a_cut_chat_keeps_its_mask_in_step():
    chat = cut_chat(encode_chat(BYTES, turns("a" * 50, "bc", "d", "efghijklmnop")), context=64)
    assert len(chat.ids) == 65 and learned(BYTES, chat) == ["bc</s>", "efghijklmn"]


CHATS = [turns(a, a[::-1], "more", a) for a in ("ab", "cde", "fg", "hij", "k")]


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    """A base model with no template, tuned until it knows `CHATS`."""
    folder = tmp_path_factory.mktemp("chat")
    base = write_model(folder / "base", "llama", max_position_embeddings=256)
    file = write(folder / "chats.jsonl", [{"messages": chat} for chat in CHATS])
    settings = {"init": base, "data.train": file, "data.valid": file, "train.steps": 70}
    settings |= {"optimizer.learning_rate": 0.02, "data.context": 128, "train.batch_size": 4}
    flags = [f"--config.{key}={value}" for key, value in settings.items()]
    done = call_lm("train", "--config=finetune", f"--workdir={folder / 'run'}", *flags)
    return folder, flags, done


def test_a_base_model_learns_to_chat_and_to_end_its_turns(tuned):
    folder, _, done = tuned
    assert "step 1/70  loss" in done.stderr
    said = call_lm("chat", f"--model={folder / 'run'}", "--temperature=0", input="cde\nmore\n")
    assert said.stdout == "edc\ncde\n"


def test_a_tuned_model_compares_with_its_base(tuned):
    models = [lm.load(tuned[0] / name) for name in ("base", "run")]
    best, worst = lm.compare(models, tuned[0] / "chats.jsonl").models
    assert (best.model, worst.model) == (models[1].name, models[0].name) and best.value < 1.5


def test_eval_scores_the_assistants_turns_and_packing_changes_no_loss(tuned, monkeypatch):
    monkeypatch.setitem(MOST_LOGITS, "cpu", 4096)  # As for a large vocabulary.
    folder = tuned[0]
    model = lm.load(folder / "base")
    scores, total = model.evaluate(folder / "chats.jsonl"), 0.0
    for chat in CHATS:
        for turn in (1, 3):
            asked = encode_chat(model.tokenizer, chat[:turn], True).ids
            reply = [model.tokenizer.id_of(letter) for letter in chat[turn]["content"]]
            ids = np.array([[*asked, *reply, model.tokenizer.eos_id]])
            total -= model.model.score(ids, ids >= 0)[0, len(asked) - 1 :].sum()
    assert scores.tokens == 32 and scores.nll == pytest.approx(total, rel=1e-4)
    plan, batch = planned(folder / "base", folder / "chats.jsonl")
    loss = jax.jit(plan.task.loss)(model.model.params, None, batch, None)[0]["loss"]
    assert (batch.positions == 0).sum(1).max() > 1
    assert tuple(loss) == pytest.approx((total, 32), rel=1e-4)


def planned(model, file):
    settings = {"init": str(model), "data.train": str(file), "data.valid": str(file)}
    config = lm.load_config("finetune", settings | {"data.context": 128, "train.batch_size": 4})
    plan = resolve(*read_data(config), RunDirectory(file.with_name("unused"))).plan
    assert len(plan.batches) == 1
    return plan, plan.batches.batch(0, 0, np.arange(4))


def test_a_dry_run_marks_what_is_learned(tuned):
    config = lm.load_config("finetune", dict(f[9:].split("=") for f in tuned[1][:2]))
    example = lm.dry_run(config, "1xH100").example
    assert [text for text, is_learned in example if is_learned] == ["ba</s>", "ab</s>"]


def test_a_conversation_reads_each_message_once_and_says_what_it_would_afresh(tuned, monkeypatch):
    model, starts, start = lm.load(tuned[0] / "run"), [], NeuralLM.start
    monkeypatch.setattr(NeuralLM, "start", lambda *given: starts.append(1) or start(*given))
    chat = Chat(model, Decoding(max_tokens=8, temperature=2))
    asked, replies = [], []
    for message in ("ab", "more"):
        asked.append(chat.prompt(message))
        replies.append("".join(chat.reply(message)))
    assert len(starts) == 1
    settings = dataclasses.asdict(chat.decoding)
    assert replies == [lm.generate(model, ids, **settings) for ids in asked]


@pytest.mark.peer
def test_transformers_gives_the_same_reply_from_an_export(tuned, tmp_path):
    transformers = pytest.importorskip("transformers")
    lm.export(lm.load(tuned[0] / "run"), tmp_path / "out")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert tokenizer.chat_template == DEFAULT_TEMPLATE
    given = tokenizer.apply_chat_template(
        turns("cde"), add_generation_prompt=True, return_tensors="pt"
    )
    made = model.generate(**given, max_new_tokens=10)[0, given["input_ids"].shape[1] :]
    assert tokenizer.decode(made) == "edc</s>"


@pytest.mark.peer
def test_the_loss_and_its_gradient_are_those_of_trl(tuned, tmp_path, monkeypatch):
    import safetensors.numpy

    datasets, trl = map(pytest.importorskip, ("datasets", "trl"))
    monkeypatch.setitem(MOST_LOGITS, "cpu", 4096)
    folder = write_model(tmp_path / "model", "llama", max_position_embeddings=256)
    write_tokenizer(
        folder, False, chat_template=DEFAULT_TEMPLATE, tokenizer_class="TokenizersBackend"
    )
    plan, batch = planned(folder, tuned[0] / "chats.jsonl")
    model = lm.load(folder)
    loss, gradient = jax.jit(
        jax.value_and_grad(lambda p: plan.task.loss(p, None, batch, None)[0]["loss"].total / 32)
    )(model.model.params)
    inner = dataclasses.replace(model.model, params=gradient)
    lm.export(dataclasses.replace(model, model=inner), tmp_path / "gradient")

    settings = trl.SFTConfig(tmp_path / "trl", assistant_only_loss=True, bf16=False, use_cpu=True)
    chats = datasets.Dataset.from_list([{"messages": chat} for chat in CHATS])
    trainer = trl.SFTTrainer(str(folder), settings, train_dataset=chats)
    theirs = trainer.compute_loss(trainer.model, next(iter(trainer.get_train_dataloader())))
    theirs.backward()
    assert loss == pytest.approx(theirs.item(), abs=1e-4)
    ours = safetensors.numpy.load_file(tmp_path / "gradient/model.safetensors")
    for name, weight in trainer.model.named_parameters():
        np.testing.assert_allclose(ours[name], weight.grad, atol=1e-4, err_msg=name)
