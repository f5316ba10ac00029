"""`Runner`: a loaded model as the engine sees it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias

from qserve_core import FloatName, Floats

PAGE = 32  # positions in a page of the KV cache
NOT_FINITE = -1  # what `sample` gives for a row that holds NaN or +inf, or nothing above -inf

KvDtype: TypeAlias = Literal["float16", "bfloat16", "float32", "fp8_e4m3", "fp8_e5m2"]
KV_BYTES: dict[KvDtype, int] = {"float16": 2, "bfloat16": 2, "float32": 4, "fp8_e4m3": 1, "fp8_e5m2": 1}


@dataclass(frozen=True)
class Settings:
    """What a backend is built for."""

    device: str  # a torch device name
    dtype: FloatName  # on llvm, float32 means no rounding of activations, and the others mean int8 products
    kv_dtype: KvDtype  # 8-bit types saturate, and have no scale
    pages: int  # in the KV cache
    context: int  # every position is below this
    max_tokens: int  # in one step
    max_outputs: int  # rows of logits in one step
    threads: int


class Chunk(NamedTuple):
    """Consecutive tokens of one sequence. A step is a list of chunks from different sequences."""

    tokens: Sequence[int]
    start: int  # the position of the first; the cache holds all earlier ones
    pages: array[int]  # typecode "i": the page of each run of PAGE positions, up to the chunk's end at least
    outputs: int  # how many of the last tokens need logits


class Draw(NamedTuple):
    """How to pick a token from a row of logits.

    Temperature 0 takes the first largest logit. Otherwise weights are exp((logit - largest) / temperature), and
    the filters apply in vLLM's order: `min_p` drops weights below it, `top_k` keeps the k largest, and `top_p` keeps
    the fewest largest of those that reach that share of their sum. A filter keeps all tokens that tie at its edge.
    The result is the first token, in id order, at which the running sum of kept weights passes `uniform` * total.
    """

    temperature: float = 0.0
    top_k: int = 0  # 0 keeps all
    top_p: float = 1.0
    min_p: float = 0.0
    uniform: float = 0.0  # from [0, 1)


class Runner(ABC):
    """Runs steps and samples from their logits, for one thread at a time."""

    name: str
    arithmetic: str  # for the log, such as "float16 activations, float32 sums"

    def __init__(self, settings: Settings) -> None:
        self.settings = settings

    @abstractmethod
    def run(self, chunks: Sequence[Chunk]) -> None:
        """Run one step. The caller keeps token ids, pages, positions and counts within `settings`."""

    @abstractmethod
    def logits(self, row: int) -> Floats:
        """One output row of the last step. It may be a view, which the next step overwrites."""

    @abstractmethod
    def set_logits(self, row: int, values: Floats) -> None:
        """Replace a row before sampling."""

    @abstractmethod
    def sample(self, draws: Sequence[Draw], vocabulary: int) -> list[int]:
        """A token below `vocabulary` for each of the first len(draws) output rows. The logits stay as they are."""

    def check(self) -> None:  # noqa: B027
        """Raise if no further step can run, as when a rank has died."""

    def close(self) -> None:  # noqa: B027
        """Stop any threads."""


class OverlappingRunner(Runner):
    """Its device works through a queue, so a step can be sent before the host has the tokens of the last one.

    The device keeps the order of the calls, and each call has read its arguments by the time that it returns.
    """

    @abstractmethod
    def start_sampling(self, draws: Sequence[Draw], vocabulary: int) -> Callable[[], list[int]]:
        """`sample`, without waiting. The result waits for these tokens alone, and may be called late or never."""

    @abstractmethod
    def run_ahead(self, chunks: Sequence[Chunk]) -> None:
        """`run`, where each chunk's one token is the number of a row, and stands for the token last sampled from it.

        Token 0 takes the place of NOT_FINITE.
        """
