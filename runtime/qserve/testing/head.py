"""The check of the head and the embedding."""

from __future__ import annotations

from qserve_core import CheckpointError

from .failures import ConformanceError, blamed, require
from .kernels import check_lookup
from .subject import Subject

HAS = "WeightLoader.has"
_HEADS = ("lm_head", "language_model.lm_head")


def check_head(subject: Subject) -> str:
    embedding, modules = subject.samples[0], subject.checkpoint.modules
    check_lookup(subject, embedding)
    stored = {tensor.name for head in _HEADS for tensor in modules.get(subject.loader.stored_name(head), {}).values()}
    if stored == {tensor.name for tensor in embedding.tensors.values()}:
        return "the stored head is also the embedding, whose rows are looked up"
    if stored:
        with blamed(HAS, "with a config that ties the stored head"):
            weights = subject.pull(subject.copy(), tied=True)
        require(weights.head.weight is not weights.embedding, HAS, "the stored head is not used if the config ties it")

    headless = {name: tensor for name, tensor in subject.checkpoint.tensors.items() if name not in stored}
    with blamed(HAS, "with a tied head that is not stored"):
        weights = subject.pull(subject.copy(headless), tied=True)
    require(weights.head.weight is weights.embedding, HAS, "the embedding does not stand in for a tied head")
    with blamed("WeightLoader.linear", "with no head"):
        try:
            subject.pull(subject.copy(headless), tied=False)
        except CheckpointError:
            head = "the stored head is used, even if tied" if stored else "the embedding is the head"
            return f"{head}; a missing one is tied or refused; rows are looked up"
    raise ConformanceError("WeightLoader.linear", "it gives an lm_head that does not come from the head's tensors")
