"""Reading text, storing its tokens, and cutting them into batches."""

from lm.data.batches.examples import ExampleBatches
from lm.data.batches.texts import cut_passages
from lm.data.batches.windows import TokenBatch, TrainingWindows, ValidationWindows
from lm.data.cache import tokenize_corpus
from lm.data.corpus import Corpus
from lm.data.download import fetch_data_set
from lm.data.formats.files import encoded_as
from lm.data.formats.records import read_records
from lm.data.formats.texts import read_inputs
from lm.data.labelled import Labelled, read_labelled
from lm.data.overlap import find_overlap
from lm.data.parallel import Pairs, read_pairs
from lm.data.questions import Question, read_questions
from lm.data.store import TokenStore
from lm.data.tagged import Tagged, read_tagged
from lm.data.treebanks import Treebank, read_treebank

__all__ = [
    "Corpus",
    "ExampleBatches",
    "Labelled",
    "Pairs",
    "Question",
    "Tagged",
    "TokenBatch",
    "TokenStore",
    "TrainingWindows",
    "Treebank",
    "ValidationWindows",
    "cut_passages",
    "encoded_as",
    "fetch_data_set",
    "find_overlap",
    "read_inputs",
    "read_labelled",
    "read_pairs",
    "read_questions",
    "read_records",
    "read_tagged",
    "read_treebank",
    "tokenize_corpus",
]
