"""`DtypePolicy`: which activation dtypes a format runs in."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass

from .arrays import FLOAT_NAMES, FloatName
from .errors import QServeError


@dataclass(frozen=True)
class DtypePolicy:
    supported: tuple[FloatName, ...] = FLOAT_NAMES
    preferred: FloatName | None = None  # for "auto"; by default the checkpoint's own

    def resolve(self, requested: str, stored: str | None, safe: Collection[str] = FLOAT_NAMES) -> FloatName:
        """The dtype to run in. `stored` is the config's dtype, and `safe` those that suit the model and device."""
        if requested == "auto":
            wishes = [name for name in (self.preferred, stored, "bfloat16", "float32", "float16") if name in safe]
        else:
            wishes = [requested]
        for wish in wishes:
            for dtype in self.supported:
                if dtype == wish:
                    return dtype
        raise QServeError(f"dtype {requested} is not available here: this format runs in {', '.join(self.supported)}")
