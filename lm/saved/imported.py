"""Between Hugging Face models and `Stored` ones. An architecture stands for a problem."""

import dataclasses
from typing import Any

from lm import storage
from lm.config import spec
from lm.config.names import resolve
from lm.config.specs import plain
from lm.data.batches.texts import Prompts
from lm.errors import require, warn_once
from lm.pretrained import Pretrained, read_pretrained, write_pretrained
from lm.pretrained.family import Task
from lm.pretrained.gguf import write_gguf
from lm.pretrained.uses import SETTINGS
from lm.pretrained.writing import write_adapter
from lm.saved.directory import RunDirectory
from lm.saved.stored import DATA_DEFAULTS, Stored
from lm.saved.weights import trained_params
from lm.tasks.frozen import merged
from lm.tasks.lora import ADAPTERS, attached

_PROBLEMS: dict[Task, str] = {
    "next_token": "lm.kinds.language_model.LanguageModelling",
    "masked_lm": "lm.kinds.masked_language_model.MaskedLM",
    "classify": "lm.kinds.classifier.Classification",
    "tag": "lm.kinds.tagger.Tagging",
    "embed": "lm.kinds.sentence_encoder.Contrast",
    "translate": "lm.kinds.translator.Translation",
    "answer": "lm.kinds.span_extractor.SpanExtraction",
}
_TASKS: dict[tuple[str, bool], Task] = {  # By the outermost part, and whether there are labels.
    ("Decoder", False): "next_token",
    ("VocabularyHead", False): "masked_lm",
    ("SentenceHead", True): "classify",
    ("TokenHead", True): "tag",
    ("SpanHead", False): "answer",
    ("SentenceHead", False): "embed",
    ("EncoderDecoder", False): "translate",
}


def open_imported(model: storage.PathLike, may_be_bare: bool = False) -> Stored:
    """A folder in Hugging Face's layout, or `hf:ORG/NAME`."""
    found = read_pretrained(model, may_be_bare)
    split = "file" if found.task == "next_token" else "lines"
    prefix = {"prefix": found.prefix} if found.prefix else {}
    is_reward = found.task == "classify" and len(found.labels) == 1
    problem = "lm.kinds.reward_model.RewardModelling" if is_reward else _PROBLEMS[found.task]
    if "search" in found.uses:
        problem, prefix = "lm.kinds.translator.Summarization", prefix | {"too_long": "refuse"}
    config = {
        "problem": plain(spec(resolve(problem), **prefix)),
        "model": found.network,
        "head": found.head,
        "data": DATA_DEFAULTS | {"split": split, "context": found.length},
    }
    facts: dict[str, Any] = {"labels": found.labels, "decoder_prompt": found.decoder_prompt}
    facts = {name: list(value) for name, value in facts.items() if value}
    facts |= {"prompts": found.prompts._asdict()} if found.prompts != Prompts() else {}
    facts |= found.uses
    facts |= {} if found.numbered else {"numbered": False}
    return Stored(
        found.name, config, found.tokenizer, facts, found.read_params, commit=found.commit
    )


def export_network(stored: Stored, output: storage.PathLike) -> None:
    """Writes a folder that `transformers` loads, if the settings are those of a family."""
    write_pretrained(_as_pretrained(stored), output)


def export_gguf(stored: Stored, output: storage.PathLike) -> None:
    """Writes a file that llama.cpp runs, if it has an architecture with these settings."""
    write_gguf(_as_pretrained(stored, "llama.cpp"), output)


def export_adapter(stored: Stored, output: storage.PathLike) -> None:
    """Writes the factors of a LoRA run, for `peft` to load onto its base."""
    run = RunDirectory.of_model(stored.name)
    lora, origin = stored.config.get("lora", {}), stored.config.get("init", "")
    require(
        lora.get("rank") and run.has_weights and not run.weights.exists(),
        f"{stored.name} is not a LoRA run with a checkpoint, so it has no adapter. Give the "
        "run's own directory, or leave out --format.",
    )
    params = trained_params(run, run.read())
    factors, scale = params.pop(ADAPTERS), lora["alpha"] / lora["rank"]
    of_head = {"head": factors.pop("head")} if "head" in factors else {}  # It is saved whole.
    base = merged(attached(params | {ADAPTERS: of_head}, scale))
    if commit := run.commits().get(origin):
        origin = f"{origin.partition('@')[0]}@{commit}"
    frozen = dataclasses.replace(stored, read_params=lambda: base)
    write_adapter(_as_pretrained(frozen), factors, scale, origin, output)


def _as_pretrained(stored: Stored, reader: str = "transformers") -> Pretrained:
    config, tokenizer = stored.config, stored.tokenizer
    assert tokenizer is not None, "a network has a tokenizer"
    task = _task(stored, reader)
    length = config["data"]["context"]
    network = {"vocab_size": tokenizer.vocab_size, "context": length} | config["model"]
    length = length if task == "embed" else network["context"]
    labels, prompt = (tuple(stored.facts.get(key, ())) for key in ("labels", "decoder_prompt"))
    parts = network, config["head"], tokenizer, lambda: stored.params, length, labels, prompt
    prefix = config["problem"].get("prefix", "")
    prompts = Prompts(**stored.facts.get("prompts", {}))
    numbered = task != "classify" or stored.facts.get("numbered", "text_field" not in stored.facts)
    uses = {name: stored.facts[name] for name in SETTINGS if name in stored.facts}
    return Pretrained(stored.name, task, *parts, prefix, "", prompts, numbered, uses=uses)


def _task(stored: Stored, reader: str) -> Task:
    """By what the network gives, so that it is the same however that was trained."""
    part = stored.config["head"] or stored.config["model"]
    labelled, kind = "labels" in stored.facts, part["call"].removeprefix("lm.models.")
    require(
        (kind, labelled) in _TASKS,
        f"{stored.name} cannot be written for {reader}, which has no place for its {kind}. "
        "To move or share it as it is, copy its directory, which is self-contained.",
    )
    require(
        "gives" not in stored.facts,
        f"{stored.name} gives {stored.facts.get('gives')}, and {reader} would take its outputs for "
        "a classifier's. To move or share it, copy its directory, which is self-contained.",
    )
    if stored.facts.get("tuned", {}).get("shift"):
        warn_once(f"{reader} will take the likeliest label, without the rare classes' thresholds.")
    return _TASKS[kind, labelled]
