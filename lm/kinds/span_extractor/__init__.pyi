from .problem import SpanExtraction as SpanExtraction
