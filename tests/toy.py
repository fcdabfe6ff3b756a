"""A task and data that compile in a moment, for testing the trainer by itself."""

import dataclasses
import os
import signal

import jax
import jax.numpy as jnp
import numpy as np

from lm import training
from lm.metrics.mean import Mean
from lm.training.trees import named

WIDTH = 32
TRUTH = np.random.default_rng(0).normal(size=(WIDTH, WIDTH)).astype(np.float32) / WIDTH**0.5


class Regression:
    """Noisy linear regression with dropout. The carry is a running mean of each row's inputs."""

    def init(self, key, batch):
        params = {"kernel": 0.01 * jax.random.normal(key, (WIDTH, WIDTH)), "bias": jnp.zeros(WIDTH)}
        return params, jnp.zeros_like(batch["x"])

    def loss(self, params, carry, batch, key):
        x = batch["x"] + 0.1 * carry
        if key is not None:
            x *= jax.random.bernoulli(key, 0.99, x.shape)
        errors = jnp.mean((x @ params["kernel"] + params["bias"] - batch["y"]) ** 2, -1)
        return {"loss": Mean(errors.sum(), len(errors))}, (carry + batch["x"]) / 2


@dataclasses.dataclass(frozen=True)
class Points:
    batch_size: int = 16
    seed: int = 1
    poison: dict = dataclasses.field(default_factory=dict)  # A factor on the inputs, by cursor.

    def __len__(self):
        return 4

    def rows_in(self, cursor, shuffle):
        return self.batch_size

    def batch(self, cursor, shuffle, rows):
        rng = np.random.default_rng([self.seed, shuffle, cursor])
        x, noise = rng.normal(size=(2, self.batch_size, WIDTH)).astype(np.float32)
        y = x @ TRUTH + noise / 2
        return {"x": x[rows] * np.float32(self.poison.get(cursor, 1)), "y": y[rows]}


def fit(
    workdir, steps=40, data=None, stop_at=None, optimizer=None, hooks=(), trainable=None, **options
):
    """Trains the toy. With `stop_at`, this process gets a SIGTERM at that step."""

    def stop(row):
        if row["step"] == stop_at:
            os.kill(os.getpid(), signal.SIGTERM)

    settings = {"log_every": 1, "eval_every": 10, "checkpoint_every": 10} | options
    return training.train(
        Regression(),
        data or Points(),
        optimizer or training.make_optimizer(steps, learning_rate=0.02),
        training.Options(steps, **settings),
        workdir=workdir,
        valid=Points(seed=2),
        trainable=trainable,
        hooks=[stop, *hooks],
    )


def metrics(workdir):
    """The rows of a run, less their timings."""
    rows = training.read_rows(workdir / "metrics.jsonl")
    timed = ("tokens_per_second", "share_of_peak")
    return [{k: v for k, v in row.items() if k not in timed} for row in rows]


def bits(tree):
    return {name: np.asarray(x).tobytes() for name, x in named(tree).items()}


def events(workdir, kind):
    return [e for e in training.read_rows(workdir / "events.jsonl") if e["event"] == kind]


def array_file(checkpoint):
    """The file of a checkpoint that holds its large arrays."""
    files = (path for path in checkpoint.rglob("*") if path.parent.name == "d")
    return max(files, key=lambda path: path.stat().st_size)


def flip_bit(path, index):
    content = bytearray(path.read_bytes())
    content[index // 8] ^= 1 << index % 8
    path.write_bytes(content)
