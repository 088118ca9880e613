"""MTP's cache entries. Every token needs one, drafted or not, or later drafts would find holes."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from rorqual.models.model import Model
from rorqual.ops.batch import NO_SLOT, ForwardBatch
from rorqual.protocol.plan import NULL_ROW, GroupPlan
from rorqual.runner.device_state import DeviceState

MOST_TOKENS = 64  # up to about here, MTP's projection takes no longer than for one


def write_entries(
    model: Model,
    state: DeviceState,
    batch: ForwardBatch,
    hidden: Tensor,
    next_tokens: Tensor,
    size: int,
) -> Tensor:
    """Returns the MTP layer's input at each token.

    It is projected as `size` tokens, the step's with its padding. cuBLAS has a kernel for every few
    counts, and loading one that the warm-up did not would make the host wait for the whole step.
    """
    assert model.mtp
    if padding := size - (count := len(hidden)):
        next_tokens, hidden = F.pad(next_tokens, (0, padding)), F.pad(hidden, (0, 0, 0, padding))
    x = model.mtp.project(model.embed(next_tokens), hidden)[:count]
    model.mtp.write_cache(x, state.cache.layers[-1], batch)
    return x


class Unwritten(NamedTuple):
    """The entries that a step with no drafts and no prefill owes."""

    hidden: Tensor
    places: Tensor  # [4, rows]: row, next token, position and slot


class DeferredEntries:
    """Gathers the entries of plain decode steps, to read MTP's projection once for many of them.

    They are written before any step that could read them, or be given their pages.
    """

    def __init__(self, model: Model, state: DeviceState, most_tokens: int) -> None:
        self._model, self._state, self._most_tokens = model, state, most_tokens
        self._steps: list[Unwritten] = []
        self._rows = b""

    def add(self, step: Unwritten, plan: GroupPlan) -> None:
        self._steps.append(Unwritten(step.hidden.clone(), step.places.clone()))
        self._rows = plan.tree_rows.tobytes()

    def write_if_due(self, plan: GroupPlan, *, is_plain: bool) -> None:
        """`plan` is about to run; `is_plain` if it will add to the backlog."""
        if not self._steps:
            return
        width = len(self._steps[-1].hidden)
        goes_on = is_plain and plan.tree_rows.tobytes() == self._rows
        if not goes_on or (len(self._steps) + 1) * width > self._most_tokens:
            self.write()

    def write(self) -> None:
        if not self._steps:
            return
        width = len(self._steps[-1].hidden)
        steps, self._steps, table = self._steps, [], self._state.rows
        rows, tokens, positions, slots = torch.cat([step.places for step in steps], 1)
        slots = slots.masked_fill(tokens < 0, NO_SLOT)  # a later step has redone that token
        pages, live = (table.page_table, table.page_size), rows != NULL_ROW
        # The copy is aligned, as kernels were compiled to expect.
        batch = ForwardBatch(positions.clone(), slots, *pages, None, None, (len(rows),), live)
        hidden = torch.cat([step.hidden for step in steps])
        x = write_entries(self._model, self._state, batch, hidden, tokens, len(tokens))
        self._state.draft_inputs[rows[-width:]] = x[-width:]
