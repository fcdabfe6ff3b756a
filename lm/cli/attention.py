"""`lm attention`."""

from collections.abc import Collection

from absl.flags import FlagValues

from lm.errors import require, require_choice
from lm.ui.figures import check_plot
from lm.ui.flags import define, define_json, define_model, placement
from lm.ui.output import print_json, print_text


def define_attention(flags: FlagValues) -> None:
    define_model(flags)
    define(flags, "text", str, "The sentence. For a translator, the source.", required=True)
    define(flags, "target", str, "A translator's target. Default: its own greedy translation.")
    text = "cross, or the self-attention of the encoder or decoder. Default: the first that it has."
    define(flags, "kind", str, text, choices=["cross", "encoder", "decoder"])
    define(flags, "layers", [], "As in 0,5. Default: all.")
    define(flags, "heads", [], "As in 0,1, or mean. Default: all.")
    define(flags, "output", str, "A .png, .svg or .pdf file.")
    define_json(flags)


def run_attention(flags: FlagValues) -> None:
    """Draw where each head looks, as heat maps. Layers and heads count from 0.

    usage: lm attention --model=M --text=TEXT --output=FILE.png [--layers=0,5] [--heads=mean]
    """
    from lm.experiment.attention import attention_maps, plot_attention

    require(flags.output or flags.json, "Add --output=FILE.png for a picture, or --json.")
    if flags.output:
        check_plot(flags.output)
    maps = attention_maps(
        flags.model, flags.text, flags.target, flags.trust_code, **placement(flags)
    )
    kind = flags.kind or maps[0].kind
    require_choice(f"kind of attention in {flags.model}", kind, {each.kind for each in maps})
    by_layer = {each.layer: each for each in maps if each.kind == kind}
    maps = [by_layer[layer] for layer in _chosen("layers", flags.layers, by_layer)]
    every_head = range(min(len(each.weights) for each in maps))
    heads = [] if flags.heads == ["mean"] else _chosen("heads", flags.heads, every_head)
    if flags.output:
        plot_attention(maps, flags.output, heads)
    if not flags.json:
        return print_text(f"Wrote {flags.output}.")
    shown = (m.weights[heads] if heads else m.weights.mean(0, keepdims=True) for m in maps)
    rows = [m._asdict() | {"weights": w.tolist()} for m, w in zip(maps, shown, strict=True)]
    return print_json({"heads": heads or ["mean"], "maps": rows})


def _chosen(flag: str, asked: list[str], present: Collection[int]) -> list[int]:
    names = list(map(str, present))
    require(
        set(asked) <= set(names),
        f"--{flag}={','.join(asked)} does not fit this model. Choose from: {', '.join(names)}.",
    )
    return list(map(int, dict.fromkeys(asked or names)))
