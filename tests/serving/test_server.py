"""`lm serve`, through the real `openai` client, against `lm.generate` and `lm.score`."""

import contextlib
import functools
import http.client
import json
import logging
import queue
import signal
import subprocess
import threading
import urllib.parse
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import openai
import pytest
from tiny_models import sentence_model, write_model, write_tokenizer
from toy_models import Rule, chaotic, counted

import lm
from lm.errors import UserError
from lm.inference import Chat, Decoding, TextModel, complete
from lm.inference.mixture import Mixture
from lm.saved.vectors import load_embedder
from lm.serving import engine
from lm.text.plain import CharTokenizer
from support import LM, made_up_prose, user_environment

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # So `openai` calls completions.

TEMPLATE = "{% for m in messages %}{{ m.role[0] }}:{{ m.content }} {% endfor %}a:"
LETTERS = CharTokenizer("abcdefg")


def client(address, key="none"):
    return openai.OpenAI(base_url=address, api_key=key, max_retries=0)


def post(address, body, route="/completions", **headers):
    url = urllib.parse.urlsplit(address)
    connection = http.client.HTTPConnection(url.netloc)
    content = body if isinstance(body, bytes) else json.dumps({"model": "model"} | body).encode()
    connection.request(
        "POST", url.path + route, content, {"Content-Type": "application/json"} | headers
    )
    return connection


def refusal(*arguments, **headers):
    response = post(*arguments, **headers).getresponse()
    return response.status, json.load(response)["error"]


@contextlib.contextmanager
def compiling_nothing():
    compiled = []

    def note(event, *_, **about):
        compiled.extend([about] * ("backend_compile" in event))

    jax.monitoring.register_event_duration_secs_listener(note)
    try:
        yield
    finally:
        jax.monitoring.unregister_event_duration_listener(note)
    assert not compiled


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = write_model(tmp_path_factory.mktemp("llama"), "llama", max_position_embeddings=64)
    write_tokenizer(path, framed=False, chat_template=TEMPLATE)
    return str(path)


@pytest.fixture(scope="module")
def network(folder):
    """Its rows outgrow a first pool, and then the model's window."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(engine, "SMALLEST_CAPACITY", 16)
        with lm.serve(folder, port=0, slots=3, context=200) as address:
            yield client(address)


@pytest.fixture(scope="module")
def words():
    model = counted(made_up_prose(200), order=3, split="file")
    with lm.serve(model, port=0, context=64, queue=4) as address:
        yield model, address


def test_crowded_replies_are_those_of_generate_and_compile_nothing(network, folder):
    assert [model.id for model in network.models.list()] == [folder]
    settings = [{"temperature": 0}, {"seed": 3}, {"seed": 4, "top_p": 0.9, "temperature": 0.7}]
    asked = [
        {"prompt": "the owl " * (n % 4) + "sees", "max_tokens": 5 + 11 * n, **settings[n % 3]}
        for n in range(8)
    ]
    with compiling_nothing(), ThreadPoolExecutor(8) as pool:
        replies = list(pool.map(lambda a: network.completions.create(model=folder, **a), asked))
    prompts = [own.pop("prompt") for own in asked]
    expected = complete(lm.load(folder), prompts, [Decoding(**own) for own in asked])
    assert [reply.choices[0].text for reply in replies] == [best.text for [best] in expected]
    assert max(reply.usage.completion_tokens for reply in replies) > 64


def test_a_mixture_compiles_nothing_when_its_window_moves_on(folder):
    model = lm.load(folder)
    parts = [model.model, chaotic(model.tokenizer.vocab_size)]
    mixed = TextModel(Mixture(parts, [0.9, 0.1]), model.tokenizer, 0)
    asked = {"model": "model", "prompt": ["the", "the owl " * 7], "max_tokens": 70, "seed": 1}
    with lm.serve(mixed, port=0, slots=3, context=140) as address, compiling_nothing():
        reply = client(address).completions.create(**asked)
    assert [own.text for own in reply.choices] == lm.generate(mixed, asked["prompt"], 70, seed=1)


@pytest.mark.parametrize("slots", [1, 2])
def test_a_row_that_is_cancelled_at_any_moment_leaves_its_slot_to_the_next(slots):
    class Fickle(engine.Job):
        """It is cancelled once the engine has asked so many times."""

        asks = 0

        def __getattribute__(self, name):
            if name != "cancelled":
                return super().__getattribute__(name)
            self.asks -= 1
            return self.asks < 0

    model, updates = TextModel(chaotic(LETTERS.vocab_size), LETTERS, 0), queue.Queue()
    ids, endless = LETTERS.prompt("a" * 40), Decoding(900)
    for asks in range(12):
        jobs = [Fickle(ids, endless, lambda update: None) for _ in range(slots)]
        for job in jobs:
            job.asks = asks
        with engine.Engine(model, slots, 1000, 1) as running:
            running.submit([*jobs, engine.Job(ids[:2], Decoding(2), updates.put)])
            assert [updates.get(timeout=60).error for _ in range(2)] == [None, None]


def test_a_short_prompt_waits_for_no_long_one():
    model, ended = TextModel(chaotic(LETTERS.vocab_size), LETTERS, 0), queue.Queue()
    prompts = [LETTERS.prompt("a" * length) for length in (200, 2)]
    with engine.Engine(model, 2, 1000, 0) as running:
        running.submit(
            [engine.Job(p, Decoding(1), lambda _, p=p: ended.put(len(p))) for p in prompts]
        )
        assert ended.get(timeout=60) == 3


def test_an_echo_has_the_scores_of_the_prompt_whole_or_streamed():
    text = made_up_prose(1) + "é, 日本 " * 5  # Several chunks, and tokens that are half a letter.
    model = counted(made_up_prose(50) + text, 3, "file", kind="bytes")
    asked = {"model": "model", "prompt": text, "echo": True, "logprobs": 2, "temperature": 0}
    with lm.serve(model, port=0) as address:
        create = functools.partial(client(address).completions.create, **asked)
        reply, chunks = create(max_tokens=2), list(create(max_tokens=2, stream=True))
        assert create(max_tokens=0).choices[0].text == text
    found, [scored] = reply.choices[0].logprobs, lm.score(model, [text])
    assert reply.choices[0].text.startswith(text) and found.token_logprobs[0] is None
    assert found.token_logprobs[1:-2] == pytest.approx(scored.logprobs)
    assert found.token_logprobs[-1] == max(found.top_logprobs[-1].values())
    assert found.text_offset[-2] == len(text) and reply.usage.total_tokens == len(found.tokens)
    assert [token for c in chunks for token in c.choices[0].logprobs.tokens] == found.tokens


def test_a_chat_is_that_of_lm_chat(network, folder):
    expected = "".join(Chat(lm.load(folder), Decoding(6, 0), "Hm").reply("the owl"))
    parts = [{"type": "text", "text": text} for text in ("the ", "owl")]
    messages = [{"role": "system", "content": "Hm"}, {"role": "user", "content": parts}]
    asked = {"model": folder, "messages": messages, "temperature": 0, "max_completion_tokens": 6}
    reply = network.chat.completions.create(**asked, logprobs=True, top_logprobs=2)
    assert reply.choices[0].message.content == expected
    assert all(e.logprob == e.top_logprobs[0].logprob for e in reply.choices[0].logprobs.content)
    usage = {"include_usage": True}
    *chunks, last = network.chat.completions.create(**asked, stream=True, stream_options=usage)
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == expected
    assert chunks[0].choices[0].delta.role == "assistant" and last.usage == reply.usage
    assert chunks[-1].choices[0].finish_reason == reply.choices[0].finish_reason
    # What frameworks add, and which asks for nothing.
    messages += [reply.choices[0].message.model_dump(), {**messages[1], "name": "a"}]
    idle = {"parallel_tool_calls": True, "tool_choice": "auto", "metadata": {"a": "b"}}
    assert network.chat.completions.create(**asked, **idle, extra_body={"top_k": -1}).choices


@pytest.mark.peer
def test_lm_evals_client_gets_the_scores_of_our_adapter(network, folder):
    pytest.importorskip("lm_eval")
    from lm_eval.api.instance import Instance
    from lm_eval.models.openai_completions import LocalCompletionsAPI

    from lm.harness import HarnessModel

    pairs = [("the owl", " sees the cat"), ("a", " b"), ("the old ship", " finds")]
    asked = [Instance("loglikelihood", {}, pair, 0) for pair in pairs]
    url = f"{network.base_url}completions"
    remote = LocalCompletionsAPI(url, "huggingface", model=folder, batch_size=2)
    theirs, ours = (each.loglikelihood(asked) for each in (remote, HarnessModel(folder)))
    np.testing.assert_allclose(theirs, ours, atol=1e-4)
    until = {"until": ["\n"], "max_gen_toks": 6, "do_sample": False}
    asked = [Instance("generate_until", {}, (prompt, until), 0) for prompt, _ in pairs]
    assert remote.generate_until(asked) == HarnessModel(folder).generate_until(asked)


def test_stops_choices_seeds_and_penalties_on_an_ngram(words):
    model, address = words

    def texts(**asked):
        reply = client(address).completions.create(model="model", max_tokens=20, **asked)
        return [choice.text for choice in reply.choices]

    settings = Decoding(20, seed=1, n=2, stop=["."])
    expected = [each.text for own in complete(model, ["the", "the red "], settings) for each in own]
    assert texts(prompt=["the", "the red "], seed=1, n=2, stop=".") == expected
    assert texts(prompt="the") != texts(prompt="the")
    owl = str(model.tokenizer.encode("owl")[0])
    assert texts(prompt="the", logit_bias={owl: 100}) == [" owl" * 20]
    plain, varied = (texts(prompt="the", temperature=0, frequency_penalty=p)[0] for p in (0, 2))
    assert len(set(varied.split())) > len(set(plain.split()))


@pytest.mark.parametrize(
    ("body", "status", "named"),
    [
        ({"suffix": "x"}, 400, "suffix"),
        ({"best_of": 2}, 400, "best_of"),
        ({"odd name": 2}, 400, "odd name"),
        ({"temperature": "hot"}, 400, "temperature"),
        ({"max_tokens": True}, 400, "max_tokens"),
        ({"max_tokens": 64}, 400, "max_tokens"),
        ({"prompt": "the " * 64}, 400, "65 tokens"),
        ({"prompt": "x" * 5000}, 400, "characters"),
        ({"prompt": [10**30]}, 400, "ids"),
        ({"prompt": []}, 400, "prompts"),
        ({"n": 10**9}, 400, "times n"),
        ({"stop": ["x"] * 17}, 400, "stop"),
        ({"logit_bias": {"999": 1}}, 400, "logit_bias"),
        ({"model": "other"}, 404, "only the model"),
        (b"[" * 100_000, 400, "JSON"),
        (b'{"model": "model", "prompt": "\\ud800"}', 400, "JSON"),
        (b"[]", 400, "body"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_request_is_refused_by_name(words, body, status, named):
    found, error = refusal(words[1], body)
    assert found == status and named in error["message"] and error["type"]


def test_other_routes_pages_and_large_bodies_are_refused(words):
    address, said = words[1], [{"role": "user", "content": "a"}]
    assert refusal(address, {}, "/nothing")[0] == 404
    assert "only completions" in refusal(address, {"input": "a"}, "/embeddings")[1]["message"]
    assert (
        "no chat template"
        in refusal(address, {"messages": said}, "/chat/completions")[1]["message"]
    )
    assert (
        refusal(address, {"messages": said, "tools": [{}]}, "/chat/completions")[1]["param"]
        == "tools"
    )
    assert refusal(address, {}, Origin="http://example.org")[0] == 403
    assert refusal(address, {}, Origin="null")[0] == 403
    assert refusal(address, {}, Host="example.org", Origin="http://example.org")[0] == 403
    assert refusal(address, {}, **{"Content-Type": "text/plain"})[0] == 415
    assert refusal(address, b"", **{"Content-Length": "9999999"})[0] == 413


def test_any_other_address_needs_the_key(words, monkeypatch):
    monkeypatch.delenv("LM_API_KEY", raising=False)
    with pytest.raises(UserError, match="LM_API_KEY"), lm.serve(words[0], "0.0.0.0", 0):
        pass
    port = urllib.parse.urlsplit(words[1]).port
    with pytest.raises(UserError, match="--port"), lm.serve(words[0], port=port):
        pass
    monkeypatch.setenv("LM_API_KEY", "secret")
    with lm.serve(words[0], port=0) as address:
        assert client(address, "secret").models.retrieve("model").id == "model"
        with pytest.raises(openai.AuthenticationError):
            client(address, "secre").models.list()


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_gives_429_until_a_client_goes_away(stream):
    entered, long = threading.Event(), LETTERS.encode("b")[0]

    def logits(history):
        entered.set() if history[1:2] == (long,) else None
        return np.zeros(LETTERS.vocab_size)

    model = TextModel(Rule(logits, LETTERS.vocab_size), LETTERS, 0)
    with lm.serve(model, port=0, slots=1, queue=0, context=10**6) as address:
        endless = post(address, {"prompt": "b", "max_tokens": 999_000, "stream": stream})
        entered.wait()
        assert refusal(address, {"prompt": "a"})[0] == 429
        endless.close()
        assert any(post(address, {"prompt": "a"}).getresponse().status == 200 for _ in range(3000))


def test_a_failure_ends_its_requests_alone_and_logs_no_prompt(caplog):
    plain = chaotic(LETTERS.vocab_size)

    def logits(history):
        text = LETTERS.decode(history)
        assert "bad" not in text, text
        return plain.logits(history)

    with lm.serve(TextModel(Rule(logits, plain.vocab_size), LETTERS, 0), port=0) as address:
        with caplog.at_level(logging.DEBUG, "lm"):
            assert refusal(address, {"prompt": "cabbad"})[0] == 500
        assert post(address, {"prompt": "a", "max_tokens": 1}).getresponse().status == 200
    assert "AssertionError" in caplog.text and "cabbad" not in caplog.text


def test_embeddings_are_those_of_lm_embed(tmp_path):
    sentence_model(tmp_path / "model", {"pooling_mode": "cls"})
    name, texts = (
        str(tmp_path / "model"),
        [made_up_prose(20), *("a " * (n % 50) for n in range(130))],
    )
    with lm.serve(name, port=0) as address:
        for form in ({}, {"encoding_format": "float"}):
            with compiling_nothing():
                reply = client(address).embeddings.create(model=name, input=texts, **form)
            found = [each.embedding for each in reply.data]
            np.testing.assert_allclose(found, load_embedder(name).embed(texts), atol=1e-6)
        with pytest.raises(openai.BadRequestError, match="dimensions"):
            client(address).embeddings.create(model=name, input="a", dimensions=2)
        with pytest.raises(openai.BadRequestError, match="not as ids"):
            client(address).embeddings.create(model=name, input=[[1, 2]])


def test_the_command_lets_a_running_request_finish_after_sigterm(words, tmp_path):
    lm.save(words[0], name := str(tmp_path / "model"))
    command = [*LM, "serve", f"--model={name}", "--port=0", "--json"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=user_environment(), **pipes) as process:
        served = client(json.loads(process.stdout.readline())["url"])
        chunks = served.completions.create(model=name, prompt="lamp", max_tokens=600, stream=True)
        next(chunks)
        process.send_signal(signal.SIGTERM)
        assert len(list(chunks)) == 599
        assert "lamp" not in "".join(process.communicate()) and process.returncode == 0
