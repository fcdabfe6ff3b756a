"""Your own articles and summaries: `--config=summarize[:pretrained|rnn] --config.data.train=FILE`.

`pretrained` tunes Flan-T5. A new model needs tens of thousands of examples to be of use.
"""

from ml_collections import ConfigDict

from lm.config import spec
from lm.configs import translate
from lm.errors import require_choice
from lm.kinds.translator import Summarization

VARIANTS = (*translate.FAMILIES, "pretrained")


def get_config(variant: str = "transformer") -> ConfigDict:
    require_choice("variant", variant, VARIANTS)
    config = translate.get_config("transformer" if variant == "pretrained" else variant)
    config.problem = spec(Summarization)
    if variant == "pretrained":
        config.init = "hf:google/flan-t5-small"
    return config
