"""The families that lm reads and writes. An export takes the first that fits."""

from lm.pretrained.bart import BART
from lm.pretrained.bert import BERT, DISTILBERT, ROBERTA, XLM_ROBERTA
from lm.pretrained.gpt2 import GPT2
from lm.pretrained.llama import LLAMA, MISTRAL
from lm.pretrained.t5 import T5

FAMILIES = {
    family.model_type: family
    for family in (GPT2, LLAMA, MISTRAL, BERT, ROBERTA, XLM_ROBERTA, DISTILBERT, T5, BART)
}
