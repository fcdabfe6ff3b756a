from .problem import Classification as Classification
