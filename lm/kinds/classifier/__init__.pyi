from .problem import Classification as Classification
from .targets import MultiLabelling as MultiLabelling
from .targets import Regression as Regression
