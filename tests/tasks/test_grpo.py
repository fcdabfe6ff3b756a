"""The sampler against the plain network, and the losses against TRL's."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats

import lm
from lm import xla
from lm.layers import LSTM, Attention
from lm.models import Decoder
from lm.models.groups import group_logprobs, sample_groups
from lm.tasks.grpo import GRPO, Groups, PolicyGradient

PROMPTS = np.array([[1, 5, 7, 2], [3, -1, -1, -1], [4, 4, -1, -1], [-1, -1, -1, -1]])


def network(mixer):
    decoder = Decoder(11, 16, 16, 1, mixer, embedding_std=0.3, dtype="float32")
    return decoder, jax.jit(decoder.init)(jax.random.key(0), PROMPTS, PROMPTS)["params"]


def plain_logprobs(decoder, params, rows, temperature):
    """`[N, 16, V]`, by one pass over whole rows."""
    tokens = np.array([[*row, *[0] * (16 - len(row))] for row in rows])
    positions = np.broadcast_to(np.arange(16), tokens.shape)
    logits = jax.jit(decoder.apply)({"params": params}, tokens, positions)[0]
    return np.asarray(jax.nn.log_softmax(logits / temperature))


@pytest.mark.parametrize("mixer", [Attention(2), LSTM()], ids=["attention", "lstm"])
def test_the_samplers_log_probabilities_equal_the_trainers_and_the_plain_networks(mixer):
    decoder, params = network(mixer)
    sample = jax.jit(lambda key: sample_groups(decoder, params, PROMPTS, key, 4, 6, (0, 9), 0.7))
    tokens, logprobs, entropy = map(np.asarray, sample(jax.random.key(1)))
    for platform in ("cpu", "tpu"):  # Which read a prompt once, and for each completion.
        with xla.targeting(xla.Device(platform)):
            found = jax.jit(lambda: group_logprobs(decoder, params, PROMPTS, tokens, 0.7))()
        np.testing.assert_allclose(found, logprobs, atol=1e-5)
    assert (tokens[3] == -1).all() and len(set((tokens[:3] >= 0).sum(2).flat)) > 1

    places = list(np.ndindex(3, 4))
    pairs = [(PROMPTS[p][PROMPTS[p] >= 0], tokens[p, g][tokens[p, g] >= 0]) for p, g in places]
    everything = plain_logprobs(decoder, params, map(np.concatenate, pairs), 0.7)
    for place, (prompt, made), row in zip(places, pairs, everything, strict=True):
        assert not {0, 9} & set(made[:-1]) and (made[-1] in (0, 9) or len(made) == 6)
        steps = row[len(prompt) - 1 :][: len(made)]
        assert logprobs[place][: len(made)] == pytest.approx(
            steps[range(len(made)), made], abs=1e-5
        )
        assert entropy[place] == pytest.approx(-(np.exp(steps) * steps).sum(), abs=1e-4)


def test_tokens_are_drawn_as_often_as_they_are_likely():
    decoder, params = network(Attention(2))
    sample = jax.jit(lambda key: sample_groups(decoder, params, PROMPTS[:1], key, 5000, 1, (), 2.0))
    counts = np.bincount(np.ravel(sample(jax.random.key(0)).tokens))
    chances = np.exp(plain_logprobs(decoder, params, PROMPTS[:1], 2.0)[0, 3].astype(float))
    assert scipy.stats.chisquare(counts, 5000 * chances / chances.sum()).pvalue > 0.001


def test_groups_with_equal_or_missing_rewards_have_no_advantage():
    nan = np.nan
    rewards = np.array([[0.1, 0.1, 0.1], [nan, nan, nan], [nan, 5, nan], [1, nan, 3]])
    batch = Groups(None, np.zeros((4, 3, 1), int), None, None)
    for loss, size in {"grpo": 0.7071, "dr_grpo": 1, "rloo": 2}.items():
        advantages = GRPO(loss=loss, beta=0, max_tokens=1).scored(batch, rewards).advantages
        assert not advantages[:3].any()
        assert advantages[3] == pytest.approx([-size, 0, size], abs=1e-4)


@pytest.mark.peer
@pytest.mark.parametrize(
    ("loss", "settings"),
    [
        ("grpo", {"loss_type": "grpo"}),
        ("dr_grpo", {"loss_type": "dr_grpo", "scale_rewards": "none"}),
        ("dapo", {"loss_type": "dapo", "epsilon_high": 0.28}),
        ("rloo", {}),
    ],
)
def test_each_loss_and_its_gradient_equal_trls(loss, settings, tmp_path):
    trl, torch, transformers, datasets = map(
        pytest.importorskip, ("trl", "torch", "transformers", "datasets")
    )
    pieces = [*"abcdefg", "<|endoftext|>"]
    tokenizer = transformers.GPT2Tokenizer(vocab={p: i for i, p in enumerate(pieces)}, merges=[])
    tokenizer.pad_token = tokenizer.eos_token
    # Not GPT-2, whose absolute positions TRL shifts when it pads a prompt on the left.
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "vocab_size": 8}
    config = transformers.LlamaConfig(
        **sizes, num_attention_heads=2, bos_token_id=7, eos_token_id=7, initializer_range=0.3
    )
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(config)

    def ours(name):
        for part in (model, tokenizer):
            part.save_pretrained(tmp_path / name)
        return lm.load(tmp_path / name).model

    def shake():
        for weight in model.parameters():
            weight.data += 0.03 * torch.randn_like(weight)

    def reward(completions, **_):
        rewards[:] = [text.count("a") - 0.3 * len(text) for text in completions]
        return rewards

    first, rewards = ours("first"), []
    kind = "RLOO" if loss == "rloo" else "GRPO"
    arguments = getattr(trl, f"{kind}Config")(
        str(tmp_path / "trl"),
        **settings,
        num_generations=4,
        per_device_train_batch_size=12,
        max_completion_length=6,
        beta=0.1,
        temperature=0.8,
        num_iterations=2,
        disable_dropout=True,
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        report_to=[],
    )
    records = [{"prompt": prompt} for prompt in ("abc", "g", "dedf") for _ in range(4)]
    data = datasets.Dataset.from_list(records)
    trainer = getattr(trl, f"{kind}Trainer")(
        str(tmp_path / "first"), reward, arguments, data, processing_class=tokenizer
    )
    model, trainer.current_gradient_accumulation_steps = trainer.model.train(), 1
    shake()  # So that the reference, the sampler and the learner all differ.
    sampler, inputs = ours("sampler"), trainer._generate_and_score_completions(records)
    shake()
    learner, expected = ours("learner"), trainer._compute_loss(model, inputs)
    expected.backward()
    for weight in model.parameters():
        weight.data = weight.grad
    gradient = ours("gradient").params

    prompts = np.array([[0, 1, 2, -1], [6, -1, -1, -1], [3, 4, 3, 5]])
    made = np.where(inputs["completion_mask"], inputs["completion_ids"], -1).reshape(3, 4, -1)
    score = jax.jit(lambda params: group_logprobs(first.decoder, params, prompts, made, 0.8))
    method = GRPO(loss=loss, max_tokens=6, beta=0.1, temperature=0.8)
    batch = Groups(prompts, made, *(np.asarray(score(m.params)) for m in (sampler, first)))
    batch = method.scored(batch, np.reshape(rewards, (3, 4)))

    def mean(params):
        metrics = PolicyGradient(first.decoder, method).loss(params, None, batch, None)[0]
        return jnp.divide(*metrics["loss"]), metrics["clipped"]

    (value, clipped), found = jax.jit(jax.value_and_grad(mean, has_aux=True))(learner.params)
    assert 0 < clipped.value < 1 and len(set((made >= 0).sum(2).flat)) > 1
    assert value == pytest.approx(expected.item(), abs=1e-5)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=2e-5), found, gradient)
