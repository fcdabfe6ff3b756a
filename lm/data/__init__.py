"""Reading text, storing its tokens, and cutting them into batches."""

from lm.data.batches.buckets import Padded, buckets, pad
from lm.data.batches.documents import document_batches
from lm.data.batches.examples import ExampleBatches, padded_rows
from lm.data.batches.windows import TokenBatch, TrainingWindows, ValidationWindows
from lm.data.cache import tokenize_corpus
from lm.data.catalogue import DATA_SETS, DataSet
from lm.data.corpus import Chunk, Corpus, Summary
from lm.data.download import data_dir, data_path, fetch_data_set, is_fetched
from lm.data.formats.files import Source
from lm.data.formats.records import Record, read_records
from lm.data.formats.texts import read_inputs
from lm.data.label_questions import read_label_questions
from lm.data.labelled import Labelled, read_labelled, read_unlabelled
from lm.data.parallel import Pairs, read_pairs
from lm.data.questions import Question, read_questions
from lm.data.store import TokenStore
from lm.data.tagged import Tagged, read_tagged
from lm.storage import cache_dir

__all__ = [
    "DATA_SETS",
    "Chunk",
    "Corpus",
    "DataSet",
    "ExampleBatches",
    "Labelled",
    "Padded",
    "Pairs",
    "Question",
    "Record",
    "Source",
    "Summary",
    "Tagged",
    "TokenBatch",
    "TokenStore",
    "TrainingWindows",
    "ValidationWindows",
    "buckets",
    "cache_dir",
    "data_dir",
    "data_path",
    "document_batches",
    "fetch_data_set",
    "is_fetched",
    "pad",
    "padded_rows",
    "read_inputs",
    "read_label_questions",
    "read_labelled",
    "read_pairs",
    "read_questions",
    "read_records",
    "read_tagged",
    "read_unlabelled",
    "tokenize_corpus",
]
