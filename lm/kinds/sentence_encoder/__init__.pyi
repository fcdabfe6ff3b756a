from .problem import Contrast as Contrast
