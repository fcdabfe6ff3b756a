from .problem import RewardModelling as RewardModelling
