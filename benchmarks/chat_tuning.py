"""A step of chat tuning with LoRA, beside TRL's `SFTTrainer`, in float32 on the CPU.

Both sides render, mask and pack the same chats into one batch, and must give the same first loss.
TRL packs too, and does not recompute its layers, which is its quickest. Both use our default
template, since TRL's own also learn the line break after the end of a turn.
"""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from sides import CannotRun, Options, Row, Side, Work, compare, take_turns
from tuning import planned_stepper, trl_settings, trl_step

MODEL, DATA = "hf:HuggingFaceTB/SmolLM2-135M", "dolly/train.jsonl.gz"
RANK, RATE = 16, 5e-4


class Case(NamedTuple):
    model: str
    chats: Path
    rows: int
    length: int


def ours(case: Case) -> Work:
    from turns import load_as_the_command

    settings: dict[str, Any] = {"init": case.model}
    settings |= {"data.train": str(case.chats), "data.valid": str(case.chats)}
    settings |= {"train.batch_size": case.rows, "data.context": case.length, "lora.rank": RANK}
    config = load_as_the_command("finetune:lora", settings | {"optimizer.learning_rate": RATE})

    import jax

    from lm.training.step import Controls

    _, plan, stepper = planned_stepper(config, case.chats.with_name("unused"))
    if len(plan.batches) != 1:
        raise CannotRun("lm packs the chats into more than one batch.")
    batch = plan.batches.batch(0, 0, np.arange(case.rows))
    state, signals = stepper.init(plan.params), stepper.signals(0)

    def work() -> float:
        nonlocal state
        state, report = stepper.train(state, batch, Controls(np.int32(0)), signals)
        jax.block_until_ready(state)
        return float(report.metrics["loss"].value)

    return work


def peer(case: Case, template: str) -> Work:
    import datasets
    import peft
    import transformers
    import trl

    name = case.model.removeprefix("hf:")
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, chat_template=template)
    settings: Any = trl.SFTConfig(
        str(case.chats.with_name("trl")),
        per_device_train_batch_size=case.rows,
        max_length=case.length,
        packing=True,
        assistant_only_loss=True,
        learning_rate=RATE,
        **trl_settings(),
    )
    chats = datasets.Dataset.from_list(list(map(json.loads, case.chats.read_text().splitlines())))
    adapters = peft.LoraConfig(r=RANK, lora_alpha=32, target_modules="all-linear")
    trainer: Any = trl.SFTTrainer(
        name, settings, train_dataset=chats, processing_class=tokenizer, peft_config=adapters
    )
    batch, *others = trainer.get_train_dataloader()
    if others:
        raise CannotRun("TRL packs the chats into more than one batch.")
    trainer.create_optimizer()
    trainer.current_gradient_accumulation_steps = 1

    def work() -> float:
        loss = trl_step(trainer, dict(batch))
        return float(loss)

    return work


def write_chats(case: Case, tiny: bool) -> Work:
    """The first chats that fill the batch's rows, one row after another."""
    from lm.data.chats import read_chats
    from lm.data.download import data_path
    from lm.saved.loading import open_stored
    from lm.text.chat import encode_chat

    if tiny:
        write_random_model(case.model)
        said = ({"user": f"{n} and {n}?", "assistant": str(2 * n)} for n in range(20))
        found = [[{"role": role, "content": text} for role, text in s.items()] for s in said]
    else:
        rows = read_chats(data_path(DATA)).rows[:200]
        found = [list(map(dict, row.messages)) for row in rows]
    tokenizer, gaps, kept = open_stored(case.model).tokenizer, [case.length] * case.rows, []
    assert tokenizer is not None
    for messages in found:
        size = len(encode_chat(tokenizer, messages).ids) + 4  # Another packing needs some slack.
        if size <= max(gaps):
            gaps[gaps.index(max(gaps))] -= size
            kept.append(json.dumps({"messages": messages}))
    case.chats.write_text("\n".join(kept))
    return lambda: len(kept)


def write_random_model(folder: str, dtype: str = "float32", **changes: Any) -> None:
    """A Llama of bytes with random weights, so that a check needs no download."""
    import tokenizers
    import torch
    import transformers

    pieces = [*sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), "<|endoftext|>"]
    tokenizer = transformers.GPT2Tokenizer(vocab={p: id for id, p in enumerate(pieces)}, merges=[])
    tokenizer.save_pretrained(folder)
    sizes: dict[str, Any] = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1}
    sizes |= {"num_attention_heads": 2, "initializer_range": 0.2, "vocab_size": 257}
    torch.manual_seed(0)
    config = transformers.LlamaConfig(bos_token_id=256, eos_token_id=256, **sizes | changes)
    transformers.LlamaForCausalLM(config).to(getattr(torch, dtype)).save_pretrained(folder)


def rows(options: Options) -> Iterator[Row]:
    from lm.text.chat import DEFAULT_TEMPLATE

    model, length = (str(options.scratch / "model"), 96) if options.tiny else (MODEL, 512)
    case = Case(model, options.scratch / "chats.jsonl", 2, length)
    with Side(write_chats, case, options.tiny) as writer:
        count = writer.result
    with Side(ours, case) as mine, Side(peer, case, DEFAULT_TEMPLATE) as theirs:
        if not np.isclose(mine.result, theirs.result, rtol=1e-4):
            raise CannotRun(f"Our loss is {mine.result}, and TRL's {theirs.result}.")
        take_turns([mine, theirs], options.rounds(5))
        work = f"step of chat tuning, LoRA, {case.rows} x {length}"
        yield compare(work, "TRL's SFTTrainer", 1.2, mine, theirs, chats=count)
