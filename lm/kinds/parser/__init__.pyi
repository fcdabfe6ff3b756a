from .problem import Parsing as Parsing
