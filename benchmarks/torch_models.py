"""The peers of our training steps: the same models in PyTorch, starting from our weights."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

Weights = dict[str, np.ndarray]


def _linear(*kernels: np.ndarray) -> nn.Linear:
    layer = nn.Linear(len(kernels[0]), sum(kernel.shape[1] for kernel in kernels), bias=False)
    layer.weight.data = torch.tensor(np.concatenate(kernels, 1).T.copy())
    return layer


def _norm(scale: np.ndarray, modern: bool) -> nn.Module:
    norm = nn.RMSNorm(len(scale), 1e-5) if modern else nn.LayerNorm(len(scale), bias=False)
    norm.weight.data = torch.tensor(scale)
    return norm


class _Block(nn.Module):
    def __init__(self, weight: Callable[[str], np.ndarray], heads: int, modern: bool):
        super().__init__()
        self.heads, self.modern = heads, modern
        self.mixer_norm = _norm(weight("mixer_norm/scale"), modern)
        self.mlp_norm = _norm(weight("mlp_norm/scale"), modern)
        self.qkv = _linear(*(weight(f"mixer/{part}/kernel") for part in ("query", "key", "value")))
        self.out = _linear(weight("mixer/out/kernel"))
        self.up, self.down = _linear(weight("mlp/up/kernel")), _linear(weight("mlp/out/kernel"))
        if modern:
            self.query_norm = _norm(weight("mixer/query_norm/scale"), modern)
            self.key_norm = _norm(weight("mixer/key_norm/scale"), modern)

    def forward(self, x: Tensor, rotate: Callable[[Tensor], Tensor]) -> Tensor:
        parts = self.qkv(self.mixer_norm(x)).chunk(3, -1)
        q, k, v = (part.unflatten(-1, (self.heads, -1)).transpose(1, 2) for part in parts)
        if self.modern:
            q, k = rotate(self.query_norm(q)), rotate(self.key_norm(k))
        y = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(y.transpose(1, 2).reshape(x.shape))
        y = self.up(self.mlp_norm(x))
        return x + self.down(y.relu().square() if self.modern else functional.gelu(y))


class Transformer(nn.Module):
    """nanoGPT's architecture if `weights` has learned positions, or else that of `shakespeare`."""

    def __init__(self, weights: Weights, layers: int, heads: int, context: int):
        super().__init__()
        self.modern = "stack/position_embedding" not in weights
        self.embedding = nn.Parameter(torch.tensor(weights["embedding"]))
        self.blocks = nn.ModuleList(
            _Block(lambda name, i=i: weights[f"stack/layer_{i}/{name}"], heads, self.modern)  # type: ignore[misc]
            for i in range(layers)
        )
        self.final_norm = _norm(weights["final_norm/scale"], self.modern)
        if self.modern:
            size = self.embedding.shape[1] // heads
            angles = torch.arange(context)[:, None] * 10_000 ** (-torch.arange(0, size, 2) / size)
            self.cos, self.sin = angles.cos(), angles.sin()
        else:
            self.positions = nn.Parameter(torch.tensor(weights["stack/position_embedding"]))

    def rotate(self, x: Tensor) -> Tensor:
        a, b = x.chunk(2, -1)
        return torch.cat([a * self.cos - b * self.sin, b * self.cos + a * self.sin], -1)

    def forward(self, inputs: Tensor, targets: Tensor) -> Tensor:
        x = functional.embedding(inputs, self.embedding)
        x = x if self.modern else x + self.positions
        for block in self.blocks:
            x = block(x, self.rotate)
        return _loss(self.final_norm(x), self.embedding, targets)


class LSTM(nn.Module):
    """`torch.nn.LSTM` between tied embeddings."""

    def __init__(self, weights: Weights, layers: int):
        super().__init__()
        self.embedding = nn.Parameter(torch.tensor(weights["embedding"]))
        width = self.embedding.shape[1]
        self.lstm = nn.LSTM(width, width, layers)
        names = {"weight_ih": "input/kernel", "weight_hh": "recurrent", "bias_ih": "input/bias"}
        for layer in range(layers):
            for theirs, ours in names.items():
                weight = weights[f"stack/layer_{layer}/mixer/{ours}"].T.copy()
                getattr(self.lstm, f"{theirs}_l{layer}").data = torch.tensor(weight)
            getattr(self.lstm, f"bias_hh_l{layer}").requires_grad_(False).zero_()  # We have one.

    def forward(self, inputs: Tensor, targets: Tensor) -> Tensor:
        x, _ = self.lstm(functional.embedding(inputs.T, self.embedding))
        return _loss(x, self.embedding, targets.T)


def _loss(x: Tensor, table: Tensor, targets: Tensor) -> Tensor:
    return functional.cross_entropy(functional.linear(x, table).flatten(0, 1), targets.flatten())


def adamw(parameters: Iterable[Tensor], rate: float, betas: Any, weight_decay: float) -> Any:
    """As ours, it decays no vector."""
    learning = [p for p in parameters if p.requires_grad]
    groups = [
        {"params": [p for p in learning if min(p.ndim, 2) == ndim], "weight_decay": decay}
        for ndim, decay in [(2, weight_decay), (1, 0.0)]
    ]
    return torch.optim.AdamW(groups, rate, betas, fused=True)


def descend(model: Any, optimizer: Any, clip: float, inputs: Tensor, targets: Tensor) -> Tensor:
    loss = model(inputs, targets)
    optimizer.zero_grad()
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), clip)
    optimizer.step()
    return loss.detach()


def gpt2_steps(config: Any, batch: Any, weights: Weights, device: str) -> Callable[[int], float]:
    """Compiled steps of `gpt2_124m`, again and again on one batch. It gives the last loss.

    It has nanoGPT's savings: one product for queries, keys and values, and a padded table.
    """
    vocab_size, heads, settings = (
        len(weights["embedding"]),
        config.model.mixer.heads,
        config.optimizer,
    )
    weights = weights | {"embedding": np.pad(weights["embedding"], [(0, -vocab_size % 64), (0, 0)])}
    for name in [name for name in weights if "/query/" in name]:
        parts = [weights.pop(name.replace("query", part)) for part in ("query", "key", "value")]
        weights[name.replace("query", "all")] = np.concatenate(parts, -1)
    params = {n: torch.tensor(x, device=device, requires_grad=True) for n, x in weights.items()}
    inputs, targets = (torch.tensor(x, device=device).long() for x in batch[:2])
    unused = torch.arange(len(weights["embedding"]), device=device) >= vocab_size

    def norm(x: Any, name: str) -> Any:
        return functional.layer_norm(
            x, x.shape[-1:], params[f"{name}/scale"], params[f"{name}/bias"]
        )

    def dense(x: Any, name: str) -> Any:
        return functional.linear(x, params[f"{name}/kernel"].T, params[f"{name}/bias"])

    def loss(inputs: Any, targets: Any) -> Any:
        x = functional.embedding(inputs, params["embedding"]) + params["stack/position_embedding"]
        for at in (f"stack/layer_{layer}" for layer in range(config.model.layers)):
            h = dense(norm(x, f"{at}/mixer_norm"), f"{at}/mixer/all")
            q, k, v = h.view(*inputs.shape, 3, heads, -1).permute(2, 0, 3, 1, 4)
            h = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
            x = x + dense(h.transpose(1, 2).reshape(x.shape), f"{at}/mixer/out")
            h = dense(norm(x, f"{at}/mlp_norm"), f"{at}/mlp/up")
            x = x + dense(functional.gelu(h, approximate="tanh"), f"{at}/mlp/out")
        logits = (norm(x, "final_norm") @ params["embedding"].T).masked_fill(unused, -torch.inf)
        return functional.cross_entropy(logits.flatten(0, 1), targets.flatten())

    betas = settings.b1, settings.b2
    optimizer = adamw(params.values(), settings.learning_rate, betas, settings.weight_decay)
    on_gpu, parts = device == "cuda", config.train.microbatches
    compiled = torch.compile(loss, fullgraph=True, backend="inductor" if on_gpu else "aot_eager")

    def steps(count: int) -> float:
        for _ in range(count):
            optimizer.zero_grad()
            total = 0
            for part in zip(inputs.chunk(parts), targets.chunk(parts), strict=True):
                with (
                    torch.autocast(device, torch.bfloat16, enabled=on_gpu),
                    sdpa_kernel(SDPBackend.FLASH_ATTENTION),
                ):
                    share = compiled(*part) / parts
                share.backward()
                total = total + share.detach()
            torch.nn.utils.clip_grad_norm_(params.values(), settings.clip)
            optimizer.step()
        return float(total)

    return steps
