"""Every attention pattern and position encoding against a dense, masked, NumPy form."""

import jax
import numpy as np
import pytest
from layers import formulas
from layers.harness import (
    WIDTH,
    assert_close,
    bare,
    count,
    layout,
    normal,
    random_params,
    run_stack,
    shapes,
)

from lm.layers import (
    Attention,
    Bidirectional,
    Buckets,
    Context,
    Learned,
    LocalAttention,
    Positions,
    Rotary,
    Shaw,
    Sinusoidal,
    StridedAttention,
    TopKBlockAttention,
)
from lm.layers.timeline import CARRIED

# Longer than two of the groups in which local attention takes its queries.
POSITIONS = layout(
    "a" * 37,
    "." * 6 + "a" * 31,
    "a" * 7 + "." * 5 + "a" * 15 + "." * 10,
    "a" * 11 + "b" + "c" * 9 + ".." + "c" * 5 + "." + "d" * 8,
    "." * 37,
)
ONE_SIDED, TWO_SIDED = Buckets(8, 13), Buckets(12, 13, two_sided=True)


def pattern(mixer, causal):
    def sees(i, query, keys):
        others = range(i + 1 if causal else len(keys))
        if isinstance(mixer, LocalAttention):
            return [j for j in others if abs(i - j) < mixer.window]
        if isinstance(mixer, StridedAttention):
            return [j for j in others if abs(i - j) < mixer.stride or (i - j) % mixer.stride == 0]
        if isinstance(mixer, TopKBlockAttention):
            size = mixer.block
            whole = [n for n in range(len(others) // size) if n != i // size]
            whole.sort(key=lambda n: -query @ keys[n * size : (n + 1) * size].mean(0))
            return [j for j in others if j // size in [i // size, *whole[: mixer.top_k]]]
        return list(others)

    return sees


CASES = {
    "none": (Attention(), Positions(), True),
    "both ways, grouped, biased": (Attention(kv_heads=2, bias=True), Positions(), False),
    "sinusoidal": (Attention(heads=1, query_key_norm=True), Sinusoidal(100.0), True),
    "learned": (Attention(kv_heads=1), Learned(), True),
    "rotary": (Attention(kv_heads=2, query_key_norm=True), Rotary(100.0), True),
    "shaw": (Attention(kv_heads=2), Shaw(3), False),
    "buckets": (Attention(), ONE_SIDED, True),
    "buckets both ways": (Attention(kv_heads=2), TWO_SIDED, False),
    "local": (LocalAttention(window=5, kv_heads=2), Shaw(3), True),
    "local both ways": (LocalAttention(window=19), TWO_SIDED, False),
    "local, wider than the row": (LocalAttention(window=64), Rotary(), True),
    "strided": (StridedAttention(stride=4, kv_heads=2), ONE_SIDED, True),
    "strided both ways": (StridedAttention(stride=5), Shaw(7), False),
    "top-k": (TopKBlockAttention(block=4, kv_heads=2), Shaw(9), True),
    "top-k, rotary": (TopKBlockAttention(block=3, top_k=20), Rotary(), True),
    "top-k both ways": (TopKBlockAttention(block=3), TWO_SIDED, False),
}


@pytest.mark.parametrize(("mixer", "encoding", "causal"), CASES.values(), ids=CASES)
def test_attention_equals_the_formula_on_each_document_alone(mixer, encoding, causal):
    x = normal(*POSITIONS.shape, WIDTH)
    y, params = run_stack(bare(mixer, encoding, 37), x, POSITIONS, causal)

    def formula(document):
        return formulas.attention(mixer, encoding, params, document, pattern(mixer, causal))

    assert_close(y[POSITIONS >= 0], formulas.by_document(formula, x, POSITIONS))
    assert np.isfinite(y).all()  # A NaN on padding would reach the gradients.


@pytest.mark.parametrize("case", ["local", "local both ways", "rotary"])
def test_attention_in_tiles_equals_the_formula(case, monkeypatch):
    monkeypatch.setattr("lm.layers.tiles.ON_A_CPU", (4, 1))
    monkeypatch.setattr("lm.layers.sparse.WIDEST_BAND", 0)
    test_attention_equals_the_formula_on_each_document_alone(*CASES[case])


def test_tiles_obey_a_further_mask_in_bfloat16(monkeypatch):
    mixer, x = Attention(kv_heads=2), normal(2, 11, WIDTH).astype(jax.numpy.bfloat16)
    ctx = Context(count(2, 11), visible=(normal(2, 11, 11) > 0) | np.eye(11, dtype=bool))
    state = mixer.init_state(2, WIDTH, 0, x.dtype)
    params = random_params(mixer, x, state, ctx)

    def gradient():
        def total(x):
            return (mixer.apply({"params": params}, x, state, ctx)[0] ** 2).sum()

        return np.asarray(jax.jit(jax.grad(total))(x), np.float32)

    whole = gradient()
    monkeypatch.setattr("lm.layers.tiles.ON_A_CPU", (4, 2))
    assert abs(gradient() - whole).max() < 0.02 * abs(whole).max()


def test_dropout_in_tiles_is_the_same_in_the_backward_pass(monkeypatch):
    monkeypatch.setattr("lm.layers.tiles.ON_A_CPU", (4, 1))
    mixer, x, ctx = Attention(dropout=0.5, score_cap=2.0), normal(1, 9, WIDTH), Context(count(1, 9))
    state = mixer.init_state(1, WIDTH, 0, x.dtype)
    params, keys = random_params(mixer, x, state, ctx), {"dropout": jax.random.key(0)}

    def total(params, train=True):
        return mixer.apply({"params": params}, x, state, ctx.replace(train=train), rngs=keys)[
            0
        ].sum()

    value, grads = jax.jit(jax.value_and_grad(total))(params)
    # The output is linear in the values, so the gradient gives it back only under the same mask.
    assert_close((grads["value"]["kernel"] * params["value"]["kernel"]).sum(), value, 1e-4)
    assert abs(value - jax.jit(total, static_argnums=1)(params, False)) > 0.01


def test_a_carried_window_is_its_latest_tokens_in_order_and_reads_as_one_pass():
    mixer, x, positions = LocalAttention(window=5), normal(1, 16, WIDTH), count(1, 16)
    whole, params = run_stack(stack := bare(mixer, Rotary()), x, positions)
    state, step = stack.init_state(1, WIDTH, CARRIED, x.dtype), jax.jit(stack.apply)
    for part in (slice(8), slice(8, 16)):
        layers, state, _ = step({"params": params}, x[:, part], state, Context(positions[:, part]))
        assert_close(layers[-1], whole[:, part])
    assert state[0].keys.shape == (1, 4, 4, 4) and state[0].positions.tolist() == [[12, 13, 14, 15]]


def test_top_k_skips_a_block_whose_beginning_was_never_read():
    mixer, x = TopKBlockAttention(block=4, top_k=3), normal(1, 10, WIDTH)
    y, params = run_stack(bare(mixer), x, count(1, 10) + 2, capacity=6)

    def sees(i, query, keys):
        return range(0 if i < 2 else 2, i + 1)

    assert_close(y[0], formulas.attention(mixer, Positions(), params, x[0], sees))


@pytest.mark.parametrize("two_sided", [False, True])
def test_default_buckets_are_exact_at_every_distance(two_sided):
    encoding = Buckets(two_sided=two_sided, table=jax.numpy.arange(32)[:, None])
    distance = np.arange(-200, 201)
    found = jax.jit(encoding.score_bias)(np.zeros((1, 1, 1, 1)), distance[None, None, None])
    assert found.ravel().tolist() == [formulas.bucket(encoding, int(d), 0) for d in distance]


def test_buckets_have_a_bias_for_each_head_of_a_nested_mixer():
    stack = bare(Bidirectional(Attention(heads=8)), Buckets())
    params = shapes(stack, normal(1, 3, WIDTH), ((),), Context(count(1, 3), causal=False))
    assert params["relative_embedding"].shape == (32, 8)


def test_rotary_scores_depend_on_distance_alone_far_into_a_stream():
    x = np.tile(normal(1, 2, 1, 8), (2, 1, 1, 1))
    turned = np.asarray(Rotary().rotate(x, np.array([[0, 7], [10**9, 10**9 + 7]])))
    near, far = (turned[:, 0] * turned[:, 1]).sum((1, 2))
    assert_close(far, near)


def test_sinusoids_fill_an_odd_width():
    y, _ = jax.jit(lambda x, p: Sinusoidal().enter(None, x, p, 0, 1))(
        np.zeros((1, 50, 7)), count(1, 50)
    )
    assert_close(y[0], formulas.sinusoids(np.arange(50), 7, 10_000))


def test_a_position_beyond_the_learned_table_is_nan_and_not_another_positions_vector():
    y, _ = run_stack(bare(Attention(), Learned(), 3), normal(1, 1, WIDTH), np.array([[3]]))
    assert np.isnan(y).all()


@pytest.mark.parametrize(("rows", "capacity"), [(1, 0), (2, 0), (5, 0), (5, 8)])
@pytest.mark.parametrize("encoding", [Rotary(), Shaw(3), ONE_SIDED], ids=lambda x: type(x).__name__)
def test_training_in_halves_equals_one_pass_over_the_batch(encoding, rows, capacity):
    stack, x = bare(Attention(kv_heads=2), encoding), normal(rows, 37, WIDTH)
    state = stack.init_state(rows, WIDTH, capacity, x.dtype)
    params = random_params(stack, x, state, Context(POSITIONS[:rows]))

    def results(train):
        def run(params, x):
            ctx = Context(POSITIONS[:rows], train=train)
            return stack.apply({"params": params}, x, state, ctx).layers[-1]

        y, pull_back = jax.vjp(run, params, x)
        return y, pull_back(normal(*x.shape, seed=2))

    jax.tree.map(assert_close, *(jax.jit(results, static_argnums=0)(t) for t in (True, False)))
