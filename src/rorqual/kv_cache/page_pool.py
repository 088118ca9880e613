"""One attention group's KV pages, and the radix tree that shares them between requests."""

import hashlib
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice

import numpy as np

from rorqual.kv_cache.event_log import EventLog
from rorqual.kv_cache.radix_node import RadixNode
from rorqual.kv_cache.window_pool import WindowLease, WindowPool
from rorqual.protocol.plan import NULL_PAGE, Capacity
from rorqual.protocol.request import Tokens

_LEAST_BORROWED = 16  # tokens that are worth copying a page for
_LENDERS = 16  # the newest pages after a prefix, which are searched for those


@dataclass(slots=True)
class Lease:
    """A request's pages. The first are those of `nodes`; the rest are its own."""

    nodes: list[RadixNode] = field(default_factory=list)
    pages: list[int] = field(default_factory=list)
    windows: list[WindowLease] = field(default_factory=list)
    salt: str | None = None
    lender: RadixNode | None = None  # held until its page has been copied to the first of its own

    def pages_in(self, space: int) -> tuple[int, list[int]]:
        """The index of its first page, and the pages. The windows are spaces 1 onwards."""
        if not space:
            return 0, self.pages
        return self.windows[space - 1].first, self.windows[space - 1].pages


class PagePool:
    """Every page is free, in one lease as its own, or in the tree.

    MTP's cache entry for a token depends on the token after it, so with a draft a page is keyed by
    its tokens and one more: `lookahead` is 1. A request's salt is part of its first page's key, so
    different salts share nothing.

    These are the pages of the space that keeps every token. Windowed spaces have pools of their
    own, whose cached pages hang on this tree's nodes.
    """

    def __init__(
        self, capacity: Capacity, *, lookahead: int, sharing: bool, events: bool = False
    ) -> None:
        self.total, self.page_size = capacity.pages, capacity.page_size
        self.windows = [WindowPool(window, capacity.page_size) for window in capacity.windows]
        self.on_evict: Callable[[int], None] = lambda page: None
        self.events = EventLog(capacity.page_size, lookahead) if events else None
        self._lookahead = lookahead
        self._sharing = sharing
        self._free = list(range(self.total, NULL_PAGE, -1))
        self._root = RadixNode(NULL_PAGE)
        # Least recently used first. A node enters after its children, so only leaves are evicted.
        self._unheld: OrderedDict[RadixNode, None] = OrderedDict()

    @property
    def cached(self) -> int:
        return len(self._unheld)

    @property
    def available(self) -> int:
        return len(self._free) + len(self._unheld)

    @property
    def is_unused(self) -> bool:
        return self.available == self.total and all(w.available == w.total for w in self.windows)

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_size)

    def match(self, tokens: Tokens, limit: int, salt: str | None) -> list[RadixNode]:
        """The cached pages that cover the most of `tokens[:limit]`, in every space."""
        nodes, node = [], self._root
        for key in self._keys(tokens, range(limit // self.page_size), salt):
            if (child := node.children.get(key)) is None:
                break
            nodes.append(node := child)
        while not all(window.serves(nodes) for window in self.windows):
            nodes.pop()
        return nodes

    def next_entry(
        self, nodes: list[RadixNode], tokens: Tokens, salt: str | None
    ) -> tuple[RadixNode, bytes] | None:
        """The place in the tree that the page after `nodes` will take once it is computed."""
        if not self._sharing or (len(nodes) + 1) * self.page_size >= len(tokens):
            return None
        [key] = self._keys(tokens, range(len(nodes), len(nodes) + 1), salt)
        return nodes[-1] if nodes else self._root, key

    def extend_digests(
        self, digests: list[bytes], tokens: Tokens, pages: int, salt: str | None
    ) -> None:
        """Names the first `pages` pages for use outside the tree, each by its whole path."""
        for key in self._keys(tokens, range(len(digests), pages), salt):
            parent = digests[-1] if digests else b""
            digests.append(hashlib.sha256(parent + key).digest())

    def cost(self, nodes: list[RadixNode], tokens: int) -> int:
        """How far `available` would fall for a lease of `tokens` that starts with `nodes`."""
        return self.pages_for(tokens) - sum(node.holders > 0 for node in nodes)

    def lease(self, nodes: list[RadixNode], salt: str | None) -> Lease:
        for node in nodes:
            self._hold(node)
        windows = [window.lease(nodes) for window in self.windows]
        return Lease(nodes, [node.page for node in nodes], windows, salt)

    def grow(self, lease: Lease, tokens: int) -> bool:
        """Makes room for `tokens` in all, or changes nothing."""
        missing = self.pages_for(tokens) - len(lease.pages)
        if missing > self.available:
            return False
        lease.pages += [self._free.pop() if self._free else self._evict() for _ in range(missing)]
        return True

    def borrow(self, lease: Lease, tokens: Tokens, limit: int) -> int:
        """Finds a cached page that begins as a new lease's first own page will, and makes that the
        lender. Returns how many of its entries serve, which keeps within `tokens[:limit]`."""
        if self.windows or not lease.nodes:  # first pages may be another salt's
            return 0
        start, best = len(lease.nodes) * self.page_size, _LEAST_BORROWED - 1
        ours = tokens[start : min(start + self.page_size, limit + self._lookahead)]
        opening = ours[:_LEAST_BORROWED].tobytes()
        for node in islice(reversed(lease.nodes[-1].children.values()), _LENDERS):
            if node.key.startswith(opening):
                agrees = np.frombuffer(node.key, np.int32, len(ours)) == ours
                if (count := int(agrees.cumprod().sum()) - self._lookahead) > best:
                    best, lease.lender = count, node
        if not lease.lender:
            return 0
        self._hold(lease.lender)
        return best

    def release_lender(self, lease: Lease) -> None:
        if lease.lender:
            self._let_go([lease.lender])
            lease.lender = None

    def publish(self, lease: Lease, tokens: Tokens, computed: int) -> list[int]:
        """Puts the full pages of `tokens[:computed]` in the tree.

        A page that the tree has already is swapped for the tree's; their indexes are returned.
        """
        swapped = []
        full = min(computed, len(tokens) - 1) // self.page_size if self._sharing else 0
        new = range(len(lease.nodes), full)
        for index, key in zip(new, self._keys(tokens, new, lease.salt)):
            parent = lease.nodes[-1] if lease.nodes else self._root
            if node := parent.children.get(key):
                self._free.append(lease.pages[index])
                lease.pages[index] = node.page
                swapped.append(index)
            else:
                node = parent.children[key] = RadixNode(lease.pages[index], parent, key)
                if self.events:
                    self.events.stored_on_device(node, lease.salt)
            self._hold(node)
            lease.nodes.append(node)
        for window, held in zip(self.windows, lease.windows):
            window.publish(held, lease.nodes)
        return swapped

    def release(self, lease: Lease) -> None:
        for window, held in zip(self.windows, lease.windows):
            window.release(held)
        self._free += reversed(lease.pages[len(lease.nodes) :])
        self.release_lender(lease)
        self._let_go(reversed(lease.nodes))

    def flush(self) -> None:
        while self._unheld:
            self._free.append(self._evict())

    def audit(self, leases: list[Lease]) -> None:
        """Raises unless every page has exactly one owner, and every node knows its holders."""
        owned, holders = list(self._free), Counter[RadixNode]()
        for lease in leases:
            owned += lease.pages[len(lease.nodes) :]
            holders.update(filter(None, [*lease.nodes, lease.lender]))
        nodes = list(self._root.children.values())
        for node in nodes:
            nodes += node.children.values()
            if node.holders != holders[node] or (node in self._unheld) == bool(node.holders):
                raise AssertionError(f"page {node.page} has lost count of its holders")
        if sorted(owned + [node.page for node in nodes]) != list(range(1, self.total + 1)):
            raise AssertionError("a KV page is lost, or has two owners")
        for index, window in enumerate(self.windows):
            window.audit((lease.windows[index] for lease in leases), nodes)

    def _keys(self, tokens: Tokens, pages: range, salt: str | None) -> Iterator[bytes]:
        extra = self._lookahead
        data = tokens[pages.start * self.page_size : pages.stop * self.page_size + extra].tobytes()
        stride, size = (tokens.itemsize * n for n in (self.page_size, self.page_size + extra))
        suffix = b"" if pages.start else ascii(salt).encode()
        for start in range(0, len(pages) * stride, stride):
            yield data[start : start + size] + suffix
            suffix = b""

    def _hold(self, node: RadixNode) -> None:
        node.holders += 1
        self._unheld.pop(node, None)

    def _let_go(self, nodes: Iterable[RadixNode]) -> None:
        for node in nodes:
            node.holders -= 1
            if not node.holders:
                self._unheld[node] = None

    def _evict(self) -> int:
        node, _ = self._unheld.popitem(last=False)
        assert node.parent is not None
        del node.parent.children[node.key]
        for window in self.windows:
            window.forget(node)
        self.on_evict(node.page)
        if self.events:
            self.events.removed_from_device(node)
        return node.page
