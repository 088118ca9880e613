"""Finds the decoding rows that begin with the same pages, so that a step can read those once."""

from typing import NamedTuple

import numpy as np

from rorqual.kv_cache.page_pool import Lease
from rorqual.protocol.plan import NULL_PAGE, Bundle, Capacity, Ints, bundle_size, query_blocks

_MARK_TOKENS = 256  # prefixes are compared this far apart
_NARROW_QUERIES = 16
# Measured on an H100, in the time that a block of queries takes over one cached token:
_NARROW_BLOCK = 0.6  # that of _NARROW_QUERIES
_BUNDLE_COST = 2048  # of its splits; L2 also holds a short prefix for rows that read it apart
_LEAST_SAVING = 16 * 1024  # pays for a second launch


class _Order(NamedTuple):
    """Rows that share more are closer together."""

    rows: Ints
    overlaps: list[int]  # the marks that each has in common with the next
    common: int  # the tokens that those stand for


class SharedPrefixes:
    """A page of the prefix cache stands for all those before it. So a few of a row's, its marks,
    tell how far it agrees with another."""

    def __init__(self, capacity: Capacity) -> None:
        self._queries_per_key = capacity.queries_per_key
        self._stride = -(-_MARK_TOKENS // capacity.page_size)  # in pages
        self._mark_tokens = self._stride * capacity.page_size
        most = capacity.max_length // self._mark_tokens if capacity.queries_per_key else 0
        self._marks = np.full((capacity.rows + 1, most), NULL_PAGE, np.int32)
        self._counts = np.zeros(capacity.rows + 1, int)
        # Most steps decode the same rows as the one before.
        self._ordered: dict[bytes, _Order] = {}
        self._bundled: dict[int, list[Bundle]] = {}  # by nodes

    def note(self, row: int, lease: Lease) -> None:
        """The row's pages in the prefix cache have changed."""
        marks = lease.pages[self._stride - 1 : len(lease.nodes) : self._stride]
        marks = marks[: self._marks.shape[1]]
        self._marks[row], self._counts[row] = NULL_PAGE, len(marks)
        self._marks[row, : len(marks)] = marks
        self._ordered = {}

    def common_tokens(self, rows: Ints) -> int:
        """Those that the rows read, less the distinct ones."""
        return self._order(rows).common

    def bundle(self, rows: Ints, nodes: int) -> tuple[Ints, list[Bundle]]:
        """The rows in the order that the bundles need."""
        order = self._order(rows)
        if nodes not in self._bundled:
            may_pay = order.common >= _LEAST_SAVING
            self._bundled[nodes] = self._cut(order.overlaps, nodes) if may_pay else []
        return (order.rows if self._bundled[nodes] else rows), self._bundled[nodes]

    def _order(self, rows: Ints) -> _Order:
        key = np.sort(rows).tobytes()
        if key not in self._ordered:
            self._ordered, self._bundled = {key: self._sort(rows)}, {}
        return self._ordered[key]

    def _sort(self, rows: Ints) -> _Order:
        firsts = self._marks[rows[self._counts[rows] > 0], :1]
        if len(np.unique(firsts)) == len(firsts):
            return _Order(rows, [], 0)
        marks = self._marks[rows, : self._counts[rows].max()]
        order = marks.view(f"S{marks[0].nbytes}").ravel().argsort(kind="stable")
        marks = marks[order]
        overlaps = ((marks[1:] == marks[:-1]) & (marks[1:] != NULL_PAGE)).sum(1)
        return _Order(rows[order], overlaps.tolist(), int(overlaps.sum()) * self._mark_tokens)

    def _cut(self, overlaps: list[int], nodes: int) -> list[Bundle]:
        """Into the runs of rows that save the most."""
        savings = _savings(self._queries_per_key * nodes)
        # From each row on: the saving, and the first run's rows and marks.
        best = [(0.0, 1, 0)] * (len(overlaps) + 2)
        for first in reversed(range(len(overlaps))):
            choice, marks = (best[first + 1][0], 1, 0), overlaps[first]
            for count, overlap in enumerate(overlaps[first : first + len(savings) - 2], 2):
                if not (marks := min(marks, overlap)):
                    break
                own = marks * self._mark_tokens * savings[count] - _BUNDLE_COST
                if (saving := own + best[first + count][0]) > choice[0]:
                    choice = saving, count, marks
            best[first] = choice
        if best[0][0] < _LEAST_SAVING:
            return []
        bundles, first = [], 0
        while first < len(overlaps):
            _, count, marks = best[first]
            if marks:
                bundles.append(Bundle(first, count, marks * self._stride))
            first += count
        return bundles


def _savings(queries: int) -> list[float]:
    """For each token of a bundle's prefix, by how many trees it has.

    Rows that read a prefix apart mostly find it in the L2 cache, so what a bundle saves is blocks
    of queries. It takes those of a full one, however many trees it has.
    """
    size = bundle_size(queries)
    apart = _NARROW_BLOCK if queries <= _NARROW_QUERIES else query_blocks(queries)
    return [count * apart - query_blocks(size * queries) for count in range(size + 1)]
