"""The families that lm reads, and those that it writes."""

from lm.pretrained.bart import BART
from lm.pretrained.bert import BERT, DISTILBERT, ROBERTA, XLM_ROBERTA
from lm.pretrained.gpt2 import GPT2
from lm.pretrained.llama import LLAMA, MISTRAL
from lm.pretrained.t5 import T5

WRITTEN = (GPT2, LLAMA, BERT, ROBERTA, DISTILBERT, T5, BART)
# These two compute what Llama and RoBERTa do, and are written as those.
FAMILIES = {family.model_type: family for family in (*WRITTEN, MISTRAL, XLM_ROBERTA)}
