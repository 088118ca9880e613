"""The tensors that a CacheSpec describes."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from rorqual.config.cache import CacheSpec, Plane
from rorqual.protocol.plan import Window

LayerCache = Mapping[str, Tensor]  # each of a layer's planes by name, as [slots, width]


def allocate(plane: Plane, *shape: int, device: torch.device) -> Tensor:
    return torch.empty(*shape, plane.width, dtype=getattr(torch, plane.dtype), device=device)


class KvCache:
    """Each plane is one tensor, [its layers, slots, width], so one copy moves a slot in all."""

    def __init__(
        self,
        spec: CacheSpec,
        pages: int,
        page_size: int,
        device: torch.device,
        windows: Sequence[Window] = (),
    ) -> None:
        """Each space has its pages after the null page, which padding reads."""
        self._page_size = page_size
        counts = {None: pages} | {window.tokens: window.pages for window in windows}
        self.planes: dict[Plane, Tensor] = {}
        for plane, layers in spec.planes.items():
            in_page = page_size // plane.stride
            slots = (counts[plane.window] + 1) * in_page
            self.planes[plane] = allocate(plane, layers, slots, device=device)
            self.planes[plane][:, :in_page] = 0
        unused = {plane: iter(tensor) for plane, tensor in self.planes.items()}
        self.layers: list[LayerCache] = [
            {plane.name: next(unused[plane]) for plane in layer} for layer in spec.layers
        ]

    def copy_page(self, source: int, target: int) -> None:
        """In a cache with no windows."""
        for plane, tensor in self.planes.items():
            pages = tensor.unflatten(1, (-1, self._page_size // plane.stride))
            pages[:, target] = pages[:, source]
