"""Sums over ranks that the norm after them makes, through symmetric memory."""

import logging

import torch
import torch.distributed as dist
import torch.distributed._symmetric_memory as symmetric_memory
from torch import Tensor

from rorqual.ops.batch import Activation
from rorqual.ops.norm import mailboxes, twin
from rorqual.ops.norm.all_reduce import Peers, all_reduce_add_norm
from rorqual.ops.weights import Linear, Norm
from rorqual.parallel.comm import Communicator
from rorqual.parallel.symmetric import all_succeed

_CHECKED_WIDTH = 4096

log = logging.getLogger(__name__)


class FusedNorm:
    """Safe in graphs: the mailboxes are mapped once, and keep their own state on the device."""

    def __init__(self, mailbox: Tensor, peers: Peers) -> None:
        self._mailbox, self._peers = mailbox, peers

    def __call__(
        self, x: Tensor, residual: Tensor, norm: Norm, feeds: Linear | None
    ) -> tuple[Activation, Tensor]:
        return all_reduce_add_norm(x, residual, norm, feeds, self._peers)

    @classmethod
    def if_sound(
        cls, plain: Communicator, group: dist.ProcessGroup, device: torch.device
    ) -> "FusedNorm | None":
        """For a group whose symmetric memory works. Either all its ranks get one or none does."""
        size, buffers, addresses = mailboxes.mailbox_bytes(plain.part.count), [], []

        def allocate() -> None:
            buffers.append(symmetric_memory.empty(size, dtype=torch.uint8, device=device).zero_())

        def share() -> None:
            addresses.extend(symmetric_memory.rendezvous(buffers[0], group).buffer_ptrs)

        # Agreeing waits for each rank's device, so every mailbox is clear before its first use.
        if all_succeed(plain, allocate) and all_succeed(plain, share):
            candidate = cls(buffers[0], Peers(torch.tensor(addresses).to(device), plain.part.index))
            if candidate._agrees(plain, device):
                log.info("symmetric memory also sums small steps inside their norms")
                return candidate
            log.warning("the fused all-reduce and norm failed its check, so the two stay apart")
        return None

    def _agrees(self, plain: Communicator, device: torch.device) -> bool:
        """Whether it matches the two apart, and gives every rank the very same bits."""
        generator = torch.Generator().manual_seed(plain.part.index)
        norm = Norm(torch.ones(_CHECKED_WIDTH, dtype=torch.bfloat16, device=device), 1e-6)
        for tokens in (1, mailboxes.ONE_SHOT_TOKENS, mailboxes.MOST_TOKENS, 1):
            x = torch.randn(tokens, _CHECKED_WIDTH, generator=generator).to(norm.gain)
            residual = plain.broadcast(x.flip(1))
            normed = self(x, residual, norm, None)[0].values.float()
            expected = twin.rms_norm(plain.all_reduce(x.float()) + residual, norm)
            close = torch.allclose(normed, expected, rtol=0.02, atol=0.05)
            same = torch.equal(normed, plain.broadcast(normed.clone()))
            if not plain.least(int(close and same)):
                return False
        return True
