"""KL divergence from a reference, of qserve or of a peer, as `qserve eval` measures it."""

from __future__ import annotations

from types import SimpleNamespace
from typing import cast

from ..llm import LLM
from ..tools.evaluate import Estimate, evaluate
from .peers import PeerProcess

WINDOW = 512


def divergence(llm: LLM, reference: LLM, text: str, windows: int, peer: PeerProcess | None = None) -> Estimate:
    """A peer is given the tokens that `llm` would be given."""
    import torch

    if peer:
        logits = peer.logits
        stand_in = SimpleNamespace(
            tokenizer=llm.tokenizer, context=llm.context, logits=lambda ids: torch.from_numpy(logits(ids))
        )
        llm = cast(LLM, stand_in)
    estimate = evaluate(llm, text, WINDOW, reference, windows).kl_divergence
    assert estimate
    return estimate
