"""LoRA adapters in the layout of `peft`, in both directions.

Reading adds each correction to the base's tensor, under its own name, and so before a fused
projection is cut into ours. Only JSON and safetensors are opened, and no class is imported.
"""

import dataclasses
import functools
import math
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import scipy  # It imports `linalg` when that is first used.

from lm import storage
from lm.errors import UserError, require, require_finite
from lm.pretrained.family import Architecture, Config, Family, Malformed, Task, Unsupported, expect
from lm.pretrained.folder import ADAPTER_FILE, Folder
from lm.pretrained.weights import (
    Slice,
    Tree,
    is_float,
    open_files,
    places_of,
    plain_name,
    unstacked,
)

ADAPTER_WEIGHTS = "adapter_model.safetensors"

_PREFIX, _OUTPUT = "base_model.model.", "lm_head.weight"
_FACTOR = re.compile(r"(.+)\.lora_(?:([AB])\.weight|embedding_([AB]))")
_TASKS: dict[str, Task] = {
    "CAUSAL_LM": "next_token",
    "SEQ_2_SEQ_LM": "translate",
    "SEQ_CLS": "classify",
    "TOKEN_CLS": "tag",
    "QUESTION_ANS": "answer",
    "FEATURE_EXTRACTION": "embed",
}
# Any setting but these is refused if it is on. The tensors show the ranks and what was adapted.
_KNOWN = {
    *("peft_type", "task_type", "base_model_name_or_path", "revision", "init_lora_weights"),
    *("lora_alpha", "alpha_pattern", "use_rslora", "ensure_weight_tying", "r", "rank_pattern"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "bias"),
    *("modules_to_save", "fan_in_fan_out", "lora_dropout", "inference_mode", "auto_mapping"),
    *("peft_version", "megatron_core", "qalora_group_size", "eva_config", "runtime_config"),
}
_STARTS = (True, False, "gaussian", "eva", "orthogonal")  # The others change the base's weights.


class Adapter:
    """It raises `Unsupported` and `Malformed` for its settings."""

    def __init__(self, folder: Folder):
        self.folder = folder
        self.config = {key: x for key, x in folder.json(ADAPTER_FILE).items() if x is not None}
        for key, choices in {
            "peft_type": ("LORA",),
            "task_type": tuple(_TASKS),
            "init_lora_weights": _STARTS,
        }.items():
            if self.config.get(key, choices[0]) not in choices:
                raise Unsupported(key, self.config[key], ", ".join(map(str, choices)))
        for key, value in self.config.items():
            if value and key not in _KNOWN:
                raise Unsupported(key, value)
        require(
            folder.has(ADAPTER_WEIGHTS),
            f"{folder} has no {ADAPTER_WEIGHTS}. lm opens no pickle, such as adapter_model.bin, "
            "because it can run code. Load the adapter in peft, and save_pretrained.",
        )
        opened = open_files(folder, [ADAPTER_WEIGHTS])
        self.tensors = {name.removeprefix(_PREFIX): x for name, x in opened.items()}
        found = filter(None, map(_FACTOR.fullmatch, self.tensors))
        self.alphas = {factor[1]: self._alpha(factor[1]) for factor in found}

    def base(self) -> str:
        """The model that it names. An adapter from elsewhere cannot name a folder of this disk."""
        key, revision = "base_model_name_or_path", self.config.get("revision")
        name = expect(key, self.config.get(key, ""), str)
        require(name, f"{self.folder} does not name its base model. Set {key} in {ADAPTER_FILE}.")
        places = [] if self.folder.commit else [f"{self.folder}/{name.rpartition('/')[2]}"]
        places += [name] if type(self.folder) is Folder and not storage.is_remote(name) else []
        if place := next((x for x in places if Folder(x).has("config.json")), None):
            return place
        require(
            re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name),
            f"The base model of {self.folder}, {name}, is neither a folder that it can use nor a "
            f"name on the Hub. Set {key} in its {ADAPTER_FILE}.",
        )
        return f"{storage.HUB}{name}" + (f"@{revision}" if revision else "")

    def settings(self, family: Family, given: Config) -> Config:
        """What it changes in the base's config, since it may bring a head for another task."""
        if (task := _TASKS.get(self.config.get("task_type", ""))) is None:
            return {}
        names = [name for name, kind in family.architectures.items() if kind.task == task]
        if not names:
            raise Unsupported("task_type", f"{self.config['task_type']} for a {family.model_type}")
        output = self.tensors.get(f"{family.architectures[names[0]].weights.get('output')}.weight")
        count = output.get_shape()[0] if output is not None and output.get_shape() else 0
        is_same = any(name in names for name in given.get("architectures") or names)
        if is_same and count in (0, len(given.get("id2label") or ())):
            return {}
        return {"architectures": names[:1], "id2label": {}, "num_labels": count or 2}

    def applied(self, base: Mapping[str, Slice], family: Family, task: Task) -> dict[str, Slice]:
        """The `base` tensors, with those that it has saved whole, and with its corrections."""
        tensors = {plain_name(name, family): x for name, x in base.items()}
        whole = {
            plain_name(name.replace(".base_layer.", "."), family): x
            for name, x in self.tensors.items()
            if not _FACTOR.fullmatch(name)
        }
        adapted = {plain_name(f"{module}.weight", family): module for module in self.alphas}
        if tied := sorted({*whole, *adapted} & {*family.copies, *family.copies.values()}):
            if self.config.get("ensure_weight_tying"):
                raise Unsupported("ensure_weight_tying", True)
            if task in ("translate", "masked_lm"):
                raise Unsupported("target_modules or modules_to_save", tied[0])
            # In peft, a change to the table or to the output layer leaves the other as it is.
            if task == "next_token" and family.copies[_OUTPUT] in tensors:
                tensors.setdefault(_OUTPUT, tensors[family.copies[_OUTPUT]])
        tensors |= whole
        for name, module in adapted.items():
            is_table = f"{module}.lora_embedding_A" in self.tensors
            spelling = "{}.lora_embedding_{}" if is_table else "{}.lora_{}.weight"
            a, b = (self.tensors.get(spelling.format(module, part)) for part in "AB")
            transposed = is_table or not (family.transposed or name == _OUTPUT)
            require(
                _fit(tensors.get(name), a, b, transposed),
                f"The factors of {module} in {self.folder} fit no tensor of its base model. Set "
                f"base_model_name_or_path in {ADAPTER_FILE} to the model that it was trained on.",
            )
            rank = self.tensors[spelling.format(module, "A")].get_shape()[0]
            scale = self.alphas[module] / (rank**0.5 if self.config.get("use_rslora") else rank)
            tensors[name] = _Sum(tensors[name], a, b, scale, transposed)
        return tensors

    def _alpha(self, module: str) -> float:
        patterns = expect("alpha_pattern", self.config.get("alpha_pattern", {}), dict)
        try:
            own = [x for key, x in patterns.items() if re.match(rf"(.*\.)?({key})$", module)]
        except re.error as error:
            raise Malformed(f"a key of alpha_pattern is no pattern: {error}") from error
        alpha = expect("lora_alpha", [*own, self.config.get("lora_alpha", 8)][0], int, float)
        if not math.isfinite(alpha):
            raise Malformed(f"lora_alpha is {alpha}")
        return float(alpha)


def _fit(base: Slice, a: Slice, b: Slice, transposed: bool) -> bool:
    if any(x is None or not is_float(x) or len(x.get_shape()) != 2 for x in (base, a, b)):
        return False
    outputs, inputs = base.get_shape()[:: -1 if transposed else 1]
    rank = a.get_shape()[0]
    return bool(rank and (a.get_shape(), b.get_shape()) == ([rank, inputs], [outputs, rank]))


@dataclasses.dataclass(frozen=True, eq=False)
class _Sum:
    """A `Slice` of `base + scale * b @ a`, which is computed when it is read."""

    base: Slice
    a: Slice  # [rank, in]
    b: Slice  # [out, rank]
    scale: float
    transposed: bool  # Whether `base` is `[in, out]`.

    def get_shape(self) -> list[int]:
        return list(self.base.get_shape())

    def get_dtype(self) -> str:
        return "F32"

    def __getitem__(self, index: Any) -> np.ndarray:
        return np.array(_summed(self)[index])


@functools.lru_cache(maxsize=1)
def _summed(x: _Sum) -> np.ndarray:
    base, a, b = (np.asarray(part[:], np.float32) for part in (x.base, x.a, x.b))
    return base + x.scale * (a.T @ b.T if x.transposed else b @ a)


def adapter_of(
    params: Tree, factors: Tree, scale: float, family: Family, architecture: Architecture
) -> tuple[Config, dict[str, np.ndarray]]:
    """The settings and tensors of an adapter, for `scale * down @ up` on the matrices of `factors`.

    A head is saved whole, as `params` has it. Of the rest of `params`, only the shapes are read.
    """
    task, own = architecture.task, unstacked(factors)
    if task not in _TASKS.values():
        raise UserError("peft has no task for a masked language model. Leave out --format.")
    tensors, ranks, heads = {}, {}, set()
    places = places_of(params, family, architecture)
    for name, place in places.items():
        module = (plain_name(name, family) if task == "embed" else name).rpartition(".")[0]
        adapted = [path for path in place.parts if f"{path}/up" in own]
        if next(iter(place.parts)).startswith("head/"):
            tensors[name] = place.joined()
            heads.add(module)
        elif adapted:
            # Projections that are fused have a factor each, so their ranks add up.
            down = np.hstack([own[f"{path}/down"] for path in adapted])
            ups = (own.get(f"{p}/up", np.zeros((0, x.shape[1]))) for p, x in place.parts.items())
            up, ranks[module] = place.interleaved(scipy.linalg.block_diag(*ups)), down.shape[1]
            is_table = not adapted[0].endswith("kernel")
            spelling = "{}.lora_embedding_{}" if is_table else "{}.lora_{}.weight"
            tensors |= {spelling.format(module, "A"): down.T, spelling.format(module, "B"): up.T}
            require(
                not is_table or task != "translate",
                "peft cannot adapt the table that an encoder and a decoder share. Leave out "
                "--format.",
            )
            if is_table and task == "next_token" and "unembedding" not in params:  # It is tied.
                tensors |= {"lm_head.lora_A.weight": up, "lm_head.lora_B.weight": down}
                ranks["lm_head"] = len(up)
    require(ranks, "The run adapts only its head, which is no adapter. Leave out --format.")
    require(
        family.model_type != "mamba2" or not any(name.endswith("out_proj") for name in ranks),
        "peft refuses an adapter of a Mamba-2's readout. Leave out --format, or train with "
        "lora.targets=*_projection,output_gate,step.",
    )
    least = min(ranks.values())
    higher = {module: rank for module, rank in ranks.items() if rank > least}
    config = {
        "peft_type": "LORA",
        "task_type": next(theirs for theirs, ours in _TASKS.items() if ours == task),
        "r": least,
        "lora_alpha": scale * least,
        "rank_pattern": higher,
        "alpha_pattern": {module: scale * rank for module, rank in higher.items()},
        # Where transformers has fused the experts, peft finds them by their last name alone.
        "target_modules": sorted({re.sub(r".*\.experts\.\d+\.", "", name) for name in ranks}),
        "modules_to_save": sorted(heads) or None,
        "fan_in_fan_out": not family.transposed,
        "inference_mode": True,
    }
    return config, {
        _PREFIX + name: require_finite(np.ascontiguousarray(x, np.float32), name)
        for name, x in tensors.items()
    }
