"""GGUF files, run by llama.cpp's programs. `.ci/install-llama` installs those."""

import contextlib
import dataclasses
import json
import re
import shutil
import socket
import subprocess
import time
import urllib.request

import jax
import numpy as np
import pytest
from check_pretrained import our_outputs
from tiny_models import weight, write_model

import lm
from lm.config import build
from lm.errors import UserError
from lm.saved.imported import export_gguf
from lm.saved.loading import open_stored
from lm.text import ByteTokenizer, fit_tokenizer
from lm.text.chat import for_chat
from support import call_lm, hub_model, made_up_prose, train_flags

gguf = pytest.importorskip("gguf")

TEXT = "The owl sees a long, cold river."
AWKWARD = (
    "  The old\towl's   eyes\r\n\n\n saw 12345.67 café 東京 🦉‍❄️ Ωμέγα, I'LL <s> </s><0x41> "
    "<|endoftext|> <|im_end|> \\n \u00a0\x7f def f(x):\n        return x  "
)
EXACT = "--flash-attn", "off", "--cache-type-k", "f32", "--cache-type-v", "f32", "--threads", 1
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 10}
NETWORKS = {  # Changes to the reference models.
    "gpt2": {},
    "llama": {},
    "llama_tied": {},
    "qwen2": {"use_sliding_window": False, "layer_types": [], "head_dim": 2, "rope_scaling": YARN},
    "qwen3": {},
    "olmo2": {"hidden_size": 32, "tie_word_embeddings": True},
    "gemma2": {},
    "gemma3": {},
    "neox": {},
    "mixtral": {"sliding_window": None},
    "qwen3_moe": {"norm_topk_prob": True},
    "mamba2": {"use_bias": False, "use_conv_bias": True, "state_size": 16},
    "qwen3_5": {"linear_key_head_dim": 16, "linear_value_head_dim": 16, "rms_norm_eps": 1e-6},
}


def command_of(program, *arguments):
    if not shutil.which(f"llama-{program}"):
        pytest.skip("needs llama.cpp's programs on PATH")
    return [f"llama-{program}", *map(str, arguments)]


def llama(program, *arguments):
    command = command_of(program, *arguments)
    done = subprocess.run(command, capture_output=True, stdin=subprocess.DEVNULL, timeout=300)
    assert done.returncode == 0, done.stderr.decode(errors="replace")[-1500:]
    return done.stdout.decode(errors="replace")


def their_ids(file, text, *flags):
    (prompt := file.with_suffix(".txt")).write_bytes(text.encode())
    return json.loads(llama("tokenize", "-m", file, "-f", prompt, "--ids", "--no-escape", *flags))


def their_reply(file, prompt, count, *flags):
    return llama(
        *("completion", "-m", file, "-p", prompt, "-n", count, "--temp", 0, *EXACT),
        *("--no-display-prompt", "--no-warmup", "--ctx-size", 128, *flags),
    )


@contextlib.contextmanager
def served(file):
    """A function that posts JSON to llama.cpp's server."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = command_of("server", "-m", file, "--host", "127.0.0.1", "--port", port, *EXACT)
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def post(path, **body):
        while server.poll() is None:
            with contextlib.suppress(OSError):  # It is starting.
                opener.open(f"http://127.0.0.1:{port}/health").close()
                break
            time.sleep(0.1)
        with opener.open(f"http://127.0.0.1:{port}/{path}", json.dumps(body).encode()) as reply:
            return json.load(reply)

    with subprocess.Popen([*command, "--ctx-size", "256", "--parallel", "1"]) as server:
        try:
            yield post
        finally:
            server.kill()


def random_model(folder, name, tokenizer=None, **changes):
    """The network of a reference model, with another tokenizer."""
    stored = open_stored(write_model(folder / "origin", name, **changes))
    tokenizer, one = tokenizer or ByteTokenizer(), np.zeros((1, 1), int)
    model = stored.config["model"] | {"vocab_size": tokenizer.vocab_size}

    def params():
        shapes = jax.eval_shape(build(model).init, jax.random.key(0), one, one)["params"]
        return jax.tree.map_with_path(lambda path, x: weight(str(path), x.shape) * 2, shapes)

    config = stored.config | {"model": model}
    return dataclasses.replace(stored, config=config, tokenizer=tokenizer, read_params=params)


@pytest.mark.peer
@pytest.mark.parametrize("name", NETWORKS)
def test_llama_cpp_computes_the_same_logits(tmp_path, name):
    stored, file = random_model(tmp_path, name, **NETWORKS[name]), tmp_path / "model.gguf"
    export_gguf(stored, file)
    saving = "--save-logits", "--logits-output-dir", tmp_path, "--no-warmup"
    llama("debug", "-m", file, "-p", TEXT, "--ctx-size", 64, *EXACT, *saving)
    theirs = np.fromfile(tmp_path / "llamacpp-model.bin", np.float32)
    ours = our_outputs(stored, stored.tokenizer.prompt(TEXT).tolist(), [])["logits"][0, -1]
    # Its GELU is a table of 16-bit floats.
    assert np.abs(theirs - ours).max() < (5e-3 if re.match("g|neox", name) else 2e-4) * ours.std()


@pytest.mark.peer
@pytest.mark.parametrize("kind", ["bytes", "bpe"])
def test_llama_cpp_cuts_awkward_text_as_our_tokenizers_do(tmp_path, kind):
    texts = [made_up_prose(100), *[AWKWARD[:60] + AWKWARD[-40:]] * 20]
    tokenizer = fit_tokenizer(texts, sum(map(len, texts)), kind=kind)
    export_gguf(random_model(tmp_path, "llama", tokenizer), file := tmp_path / "model.gguf")
    assert their_ids(file, AWKWARD, "--no-parse-special") == tokenizer.prompt(AWKWARD).tolist()


@pytest.mark.peer
@pytest.mark.hub
@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "EleutherAI/pythia-70m"])
def test_llama_cpp_cuts_awkward_text_as_a_published_tokenizer_does(tmp_path, name):
    tokenizer = open_stored(hub_model(name)).tokenizer
    export_gguf(random_model(tmp_path, "llama", tokenizer), file := tmp_path / "model.gguf")
    assert their_ids(file, AWKWARD, "--no-parse-special") == tokenizer.prompt(AWKWARD).tolist()


@pytest.mark.peer
def test_a_model_trained_from_scratch_gives_the_same_reply_in_llama_cpp(tmp_path):
    (corpus := tmp_path / "corpus.txt").write_text(made_up_prose(300))
    run, file = tmp_path / "run", tmp_path / "model.gguf"
    call_lm("train", *train_flags(run, corpus, "text:gguf", **{"train.steps": 200}))
    done = call_lm("export", f"--model={run}", f"--output={file}", "--json")
    assert json.loads(done.stdout)["format"] == "gguf"
    ours = lm.generate(lm.load(run), "the old", 8, temperature=0)
    assert ours.strip() and their_reply(file, "the old", 8, "-no-cnv").rstrip() == ours.rstrip()


@pytest.mark.peer
def test_llama_cpp_renders_our_chat_template_as_we_do(tmp_path):
    tokenizer, file = for_chat(ByteTokenizer()), tmp_path / "model.gguf"
    export_gguf(random_model(tmp_path, "qwen3", tokenizer), file)
    roles = ("system", "user", "assistant", "user")
    messages = [{"role": role, "content": f"Line {n}, café"} for n, role in enumerate(roles)]
    with served(file) as post:
        prompt = post("apply-template", messages=messages)["prompt"]
        ids = post("tokenize", content=prompt, add_special=True)["tokens"]
    assert ids == tokenizer.chat(messages).tolist()


def test_the_file_holds_the_chat_template_and_overwrites_nothing(tmp_path):
    tokenizer, file = for_chat(ByteTokenizer()), tmp_path / "model.gguf"
    export_gguf(random_model(tmp_path, "qwen3", tokenizer), file)
    fields, before = gguf.GGUFReader(file).fields, file.read_bytes()
    assert fields["general.architecture"].contents() == "qwen3"
    assert fields["tokenizer.chat_template"].contents() == tokenizer.chat_template
    assert fields["tokenizer.ggml.eos_token_id"].contents() == tokenizer.eos_id
    with pytest.raises(UserError, match="exists"):
        export_gguf(random_model(tmp_path, "llama"), file)
    assert file.read_bytes() == before


@pytest.mark.parametrize(
    ("name", "changes", "reading", "said"),
    [
        ("llama", {"hidden_act": "relu"}, {}, "model.mlp.activation='silu', not 'relu'"),
        ("mistral_window", {}, {}, "model.mixer=Attention, not LocalAttention"),
        ("qwen3", {"rope_scaling": YARN | {"beta_fast": 8}}, {}, "high_turns=32.0, not 8"),
        ("gpt2_untied", {}, {}, "model.mixer.scaled=True, not False"),
        ("bert_masked", {}, {}, "only a decoder"),
        ("llama", {}, {"kind": "chars"}, "tokenizer.kind=chars"),
        ("llama", {}, {"kind": "bytes", "lowercase": True}, "tokenizer.lowercase=True"),
    ],
)
def test_what_llama_cpp_would_run_otherwise_is_refused(tmp_path, name, changes, reading, said):
    tokenizer = fit_tokenizer([TEXT], len(TEXT), **reading) if reading else None
    with pytest.raises(UserError, match=re.escape(said)):
        export_gguf(random_model(tmp_path, name, tokenizer, **changes), tmp_path / "model.gguf")
    assert not (tmp_path / "model.gguf").exists()
