"""Write a model for other tools: an ARPA file, a folder that transformers loads, or vectors.

usage: lm export --model=M --output=PATH [--format=word2vec|glove]
"""

from absl import flags as absl_flags
from absl.flags import FlagValues

from lm.data.formats.vector_files import FORMATS
from lm.experiment.export import export
from lm.ui.flags import define_json, define_model
from lm.ui.output import print_json, print_text


def define(flags: FlagValues) -> None:
    define_model(flags, is_run=False)
    text = "A new folder for a network, or a file such as model.arpa or model.arpa.gz."
    absl_flags.DEFINE_string("output", None, text, required=True, flag_values=flags)
    text = "Write word vectors, or a network's embedding table, as this kind of text file."
    absl_flags.DEFINE_enum("format", None, FORMATS, text, flag_values=flags)
    define_json(flags)


def run(flags: FlagValues, arguments: list[str]) -> None:
    format = export(flags.model, flags.output, flags.trust_code, flags.format or "")
    if flags.json:
        print_json({"output": flags.output, "format": format})
    else:
        print_text(f"Wrote {flags.output}.")
