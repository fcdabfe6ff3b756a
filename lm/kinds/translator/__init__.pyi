from .problem import SpanCorruption as SpanCorruption
from .problem import Translation as Translation
