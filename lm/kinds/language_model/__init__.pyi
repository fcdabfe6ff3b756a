from .dpo import PreferenceTuning as PreferenceTuning
from .grpo import Reinforcement as Reinforcement
from .problem import LanguageModelling as LanguageModelling
from .problem import TwoWayModelling as TwoWayModelling
