from .problem import SpanCorruption as SpanCorruption
from .problem import Summarization as Summarization
from .problem import Translation as Translation
