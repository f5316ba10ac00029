"""The engine's running totals."""

from dataclasses import dataclass


@dataclass(slots=True)
class Stats:
    steps: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0  # of the prompt tokens, those that the prefix cache held
    generated_tokens: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    preemptions: int = 0
    first_tokens: int = 0
    finished: int = 0
