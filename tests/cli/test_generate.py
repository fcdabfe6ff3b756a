"""`lm generate`, on an imported tokenizer with toy models, and on a public model."""

import dataclasses
import json

import numpy as np
import pytest
from tiny_models import PIECES, VOCAB_SIZE, write_model, write_tokenizer
from toy_models import Rule, chaotic

import lm
from lm.inference import Decoding, complete
from support import call_lm, hub_model

TEMPLATE = "{% for turn in messages %}{{ turn.role[0] }}{{ turn.content }}</s>{% endfor %}a"


def imported(folder, framed):
    """Its tokens are letters. Its start and end token are the same."""
    write_model(folder, "gpt2", bos_token_id=2, eos_token_id=2)
    write_tokenizer(folder, framed, chat_template=TEMPLATE, bos_token="</s>")
    return lm.load(folder)


@pytest.fixture(scope="module")
def letters(tmp_path_factory):
    model = imported(tmp_path_factory.mktemp("model"), framed=False)
    return dataclasses.replace(model, model=chaotic(VOCAB_SIZE, context=40))


def saying(text, read):
    """Answers each prompt that ends in "a" with `text`, and notes the prompt in `read`."""

    def logits(history):
        spelt = "".join(PIECES[id] for id in history)
        said = spelt.rpartition("a")[2]
        read.extend([] if said else [spelt])
        following = PIECES.index(text[len(said)] if len(said) < len(text) else "</s>")
        return np.where(np.arange(VOCAB_SIZE) == following, 0, -np.inf)

    return Rule(logits, VOCAB_SIZE, context=40)


@pytest.fixture
def generate(monkeypatch, letters):
    def run(*flags, model=letters.model, **options):
        loaded = dataclasses.replace(letters, model=model)
        monkeypatch.setattr("lm.cli.use.load", lambda *_, **__: loaded)
        return call_lm("generate", "--model=m", *flags, **options)

    return run


def rows(done):
    return [json.loads(line) for line in done.stdout.splitlines()]


@pytest.mark.parametrize(
    ("framed", "prompt", "ids"), [(False, "b", [5, 7]), (True, "b", [0, 5, 7]), (False, "", [2])]
)
def test_an_imported_model_begins_as_its_tokenizer_does(letters, tmp_path, framed, prompt, ids):
    read = []
    rule = Rule(lambda history: read.append(history) or np.eye(VOCAB_SIZE)[2], VOCAB_SIZE)
    model = dataclasses.replace(imported(tmp_path, framed) if framed else letters, model=rule)
    [[result]] = complete(model, [prompt], Decoding(temperature=0))
    assert read == [tuple(ids)] and result.finish == "end"


def test_a_file_gives_a_line_for_each_prompt_as_if_it_were_alone(generate, letters):
    prompts, flags = ["ab", "", "a longer one"], ["--input=-", "--max_tokens=9", "--seed=4"]
    texts = [lm.generate(letters, prompt, 9, seed=4) for prompt in prompts]
    given = "\r\n".join(prompts)
    assert rows(generate(*flags, "--json", input=given)) == [{"text": text} for text in texts]
    lines = generate(*flags, "--batch_size=2", input=given).stdout.splitlines()
    assert lines == [p + text.replace("\n", "\\n") for p, text in zip(prompts, texts, strict=True)]


def test_the_best_beams_come_with_their_scores(generate):
    flags = ["--prompt=ab", "--beams=3", "--max_tokens=4"]
    [row] = rows(generate(*flags, "--n=3", "--json"))
    scores = [beam["score"] for beam in row["all"]]
    assert scores == sorted(set(scores), reverse=True) and len(scores) == 3
    assert generate(*flags).stdout == f"ab{row['text']}\n"
    assert generate(*flags, "--n=2").stdout.startswith(f"{scores[0]:.4f}\tab")


def test_a_stop_string_may_hold_an_escape(generate):
    model = saying("x.\ny", [])
    assert generate("--prompt=a", model=model).stdout == "ax.\ny\n"
    assert generate("--prompt=a", r"--stop=.\n", "--stop=y", model=model).stdout == "ax\n"


def test_a_chat_reads_the_template_and_remembers_its_turns(generate):
    model = saying("ok", read := [])
    assert generate("--chat", "--system=b", "--prompt=hi", model=model).stdout == "ok\n"
    assert generate("--chat", model=model, input="hi\n\nbye\n").stdout == "ok\nok\n"
    spelt = [prompt.replace("▁", "") for prompt in read]
    assert spelt == ["sb</s>uhi</s>a", "uhi</s>a", "uhi</s>aok</s>ubye</s>a"]


def test_a_long_prompt_is_never_cut_silently(generate):
    cut = generate("--prompt=" + "a" * 60, "--max_tokens=1", "--long_prompt=cut")
    assert "61 tokens" in cut.stderr
    late = generate("--input=-", "--batch_size=1", input="a\n" + "a" * 60, status=2)
    assert "Prompt 2 has 61 tokens" in late.stderr
    refused = generate("--prompt=" + "a" * 60, status=2)
    assert "context is 40" in refused.stderr and not refused.stdout


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--prompt=a --input=-", "not both"),
        ("--system=a", "Add --chat"),
        ("--chat --n=2", "one reply"),
        ("--beams=2 --top_k=5", "draws nothing"),
        ("--stop=", "stop string is empty"),
    ],
)
def test_flags_that_clash_are_refused(generate, flags, message):
    assert message in generate(*flags.split(), status=2).stderr


@pytest.mark.hub
@pytest.mark.peer
def test_a_batch_of_beams_equals_that_of_transformers():
    name, prompts = hub_model("distilbert/distilgpt2"), ["Thanks for reading", "In 1905, Einstein"]
    transformers = pytest.importorskip("transformers")
    peer = transformers.AutoModelForCausalLM.from_pretrained(name.removeprefix("hf:"))
    tokenizer = transformers.AutoTokenizer.from_pretrained(name.removeprefix("hf:"))
    found = complete(lm.load(name), prompts, Decoding(8, beams=3, n=3, length_penalty=0.5))
    for prompt, beams in zip(prompts, found, strict=True):
        expected = peer.generate(
            **tokenizer(prompt, return_tensors="pt"),
            max_new_tokens=8,
            num_beams=3,
            num_return_sequences=3,
            length_penalty=0.5,
            output_scores=True,
            return_dict_in_generate=True,
        )
        texts = tokenizer.batch_decode(expected.sequences, skip_special_tokens=True)
        assert [prompt + beam.text for beam in beams] == texts
        scores = expected.sequences_scores.tolist()
        assert [beam.score for beam in beams] == pytest.approx(scores, abs=1e-3)
