"""What each parameter is for. Sharding, Muon, weight decay, LoRA and quantization all ask here."""

import contextlib
import contextvars
import enum
from collections.abc import Iterator, Mapping, Sequence


class Role(enum.StrEnum):
    """A projection is `[in, out]`, or `[experts, in, out]` for a stack of them."""

    INPUT = "input"  # A projection into a layer, or within one.
    OUTPUT = "output"  # A projection out of a layer, back to the model's width.
    EMBEDDING = "embedding"  # [V, D], a row for each token.
    UNEMBEDDING = "unembedding"  # [D, V], the projection to the logits.
    TABLE = "table"  # Other rows that are looked up, such as positions.
    NORM = "norm"
    BIAS = "bias"
    OTHER = "other"  # Such as a CRF's transitions.

    @property
    def is_projection(self) -> bool:
        return self in (Role.INPUT, Role.OUTPUT)

    @property
    def is_linear_map(self) -> bool:
        """Whether it can be adapted by LoRA, quantized, or held in half precision."""
        return self.is_projection or self in (Role.EMBEDDING, Role.UNEMBEDDING)


Roles = Mapping[str, Role]  # By name, such as `stack/layer_0/mlp/up/kernel`.

_declared: contextvars.ContextVar[dict[str, Role]] = contextvars.ContextVar("declared")


def declare(roles: Roles) -> None:
    """For the code that creates these parameters. A layer calls `lm.layers.parameter`."""
    _declared.get({}).update(roles)


@contextlib.contextmanager
def declarations() -> Iterator[Roles]:
    """The roles of the parameters that are created within it."""
    token = _declared.set({})
    try:
        yield _declared.get()
    finally:
        _declared.reset(token)


def role_of(name: str, shape: Sequence[int], declared: Roles | None = None) -> Role:
    """The declared role, or else the one that the name and shape imply.

    `name` may have a prefix, as a teacher's weights and an optimizer's moments do.
    """
    parts = name.split("/")
    for ending in ("/".join(parts[start:]) for start in range(len(parts))):
        if declared and ending in declared:
            return Role(declared[ending])
    last = parts[-1]
    if last in ("scale", "bias"):
        return Role.NORM if last == "scale" else Role.BIAS
    if len(shape) == 2 and "embedding" in name:
        return {"embedding": Role.EMBEDDING, "kernel": Role.UNEMBEDDING}.get(last, Role.TABLE)
    if len(shape) == 2 and last in ("kernel", "recurrent", "query"):
        return Role.OUTPUT if name.endswith("out/kernel") else Role.INPUT
    # Not a depthwise filter `[size, 1, D]`, nor a projection to heads `[D, H, D / H]`.
    if len(shape) == 3 and min(shape[1:]) > 1 and shape[0] <= max(shape[1:]):
        return Role.OUTPUT if name.removesuffix("/kernel").endswith("out") else Role.INPUT
    return Role.BIAS if last.endswith("bias") and len(shape) == 1 else Role.OTHER


def to_record(
    shapes: Mapping[str, Sequence[int]], declared: Roles, recorded: Roles | None = None
) -> dict[str, Role]:
    """The roles that a run records: those declared against their names, of stacks, and so on.

    They settle its optimizer's state and its adapters, so a run with checkpoints keeps those that
    it `recorded`. Where it recorded none, the parameter was given no special treatment.
    """
    roles = {}
    for name, shape in shapes.items():
        role, usual = role_of(name, shape, declared), role_of(name, shape)
        is_unusual = len(shape) > 2 or (len(shape) == 2 and usual in (Role.NORM, Role.BIAS))
        if len(shape) > 1 and (is_unusual or role != usual):
            plain = Role.OTHER if is_unusual else usual
            roles[name] = role if recorded is None else Role(recorded.get(name, plain))
    return roles
