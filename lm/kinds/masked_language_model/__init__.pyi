from .problem import MaskedLM as MaskedLM
