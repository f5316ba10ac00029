"""What prompt lookup gains where a real model repeats its input, and what it costs elsewhere."""

import numpy as np
import pytest

from qserve.bench.figures import Figure, in_turns, seconds
from suite import SMOLLM2, at_least

CODE = """def load_prices(path):
    prices = {}
    with open(path) as file:
        for line in file:
            name, price = line.strip().split(",")
            prices[name] = float(price)
    return prices


def total_cost(prices, basket):
    total = 0.0
    for name, count in basket.items():
        if name not in prices:
            raise KeyError(f"no price for {name}")
        total += prices[name] * count
    return round(total, 2)
"""
PROSE = (
    "The ferry leaves the north pier at seven each morning and reaches the island before nine. In winter the crossing "
    "is often rough, so the crew ties down the bicycles and serves no hot drinks. Passengers who miss the last boat "
    "can sleep at the old customs house, which has twelve beds and a small kitchen."
)
QUESTIONS = {
    "repeat": f"{PROSE}\n\nCopy the text above.",
    "edit": f"Rename the variable `prices` to `costs` in this code, and print all of it.\n\n```python\n{CODE}```",
    "story": "Write a story about a lighthouse keeper.",
    "explain": "Explain how vaccines work.",
}


@pytest.mark.parametrize(
    ("task", "temperature", "target"),
    [("repeat", 0, 1.5), ("edit", 0, 1.5), ("story", 0, 0.97), ("explain", 0, 0.97), ("story", 1, 0.97)],
)
def test_lookup(suite, task, temperature, target):
    messages = [{"role": "user", "content": QUESTIONS[task]}]
    fields = {"temperature": temperature, "max_tokens": 200, "seed": 0}
    with suite.ours(suite.model(SMOLLM2)) as plain, suite.ours(suite.model(SMOLLM2), speculation=True) as guessing:
        (answer,) = plain.llm.chat(messages, **fields)
        prompt = answer.prompt_token_ids
        assert guessing.llm.generate(prompt, **fields)[0].token_ids == answer.token_ids
        guessed = guessing.llm.engine.stats.accepted_tokens
        sides = {side: lambda side=side: seconds(side.llm.generate, prompt, **fields) for side in (plain, guessing)}
        times = in_turns(sides, suite.rounds(9))
    gain = Figure.of(np.divide(times[plain], times[guessing]), "x")
    row = {"task": task, "temperature": temperature, "tokens": len(answer.token_ids), "guessed": guessed, "gain": gain}
    suite.add("Speculation on SmolLM2, prefill included", row | at_least(gain, target))
