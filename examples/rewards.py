"""A reward for `--config=grpo --config.task.reward=examples/rewards.py:brevity`."""

from typing import Any


def brevity(prompts: list[str], completions: list[str], **other_fields: Any) -> list[float]:
    return [-len(completion) / 100 for completion in completions]
