from .problem import Tagging as Tagging
