"""`PagePool`: who holds each page of the KV cache, and which full pages can be used again."""

from __future__ import annotations

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Sequence


def page_key(previous: bytes, tokens: Sequence[int]) -> bytes:
    """Names a full page by its tokens and, through the previous page's key, by all those before them."""
    return hashlib.blake2b(previous + array("i", tokens).tobytes(), digest_size=32).digest()


class PagePool:
    """A page that nobody holds is free, but keeps its key until it is taken for something else."""

    def __init__(self, count: int) -> None:
        self.count = count
        self._holders: dict[int, int] = {}
        self._blank: list[int] = []  # taken first, since their memory is already committed
        self._untouched = 0  # no page from this one on was ever used
        self._idle: OrderedDict[int, None] = OrderedDict()  # keyed pages, the longest unused first
        self._pages: dict[bytes, int] = {}
        self._keys: dict[int, bytes] = {}

    @property
    def free(self) -> int:
        return self.count - len(self._holders)

    def take(self) -> int:
        """A free page, of which there must be one."""
        if self._blank:
            page = self._blank.pop()
        elif self._untouched < self.count:
            page, self._untouched = self._untouched, self._untouched + 1
        else:
            page, _ = self._idle.popitem(last=False)
            del self._pages[self._keys.pop(page)]
        self._holders[page] = 1
        return page

    def find(self, key: bytes) -> int | None:
        return self._pages.get(key)

    def is_held(self, page: int) -> bool:
        return page in self._holders

    def share(self, page: int) -> None:
        """Hold a page that `find` gave."""
        self._idle.pop(page, None)
        self._holders[page] = self._holders.get(page, 0) + 1

    def publish(self, page: int, key: bytes) -> None:
        """Offer a full page, which will not be written again, to later sequences."""
        if key not in self._pages:
            self._pages[key], self._keys[page] = page, key

    def release(self, pages: Sequence[int]) -> None:
        for page in reversed(pages):  # so that the end of a prefix is dropped before its start
            self._holders[page] -= 1
            if not self._holders[page]:
                del self._holders[page]
                if page in self._keys:
                    self._idle[page] = None
                else:
                    self._blank.append(page)
