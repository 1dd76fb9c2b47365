"""A DataLoader's arguments, as the rest of this package reads them."""

from dataclasses import dataclass
from typing import Any

from torch.utils.data import IterableDataset

from asyncpipe.adapters.dataloader.discovery import is_torch_sampler, nested_samplers


@dataclass(frozen=True)
class Options:
    """Made afresh for each use, since torch lets a program change most arguments between epochs.

    Any other attribute is the DataLoader's, so torch's base iterator accepts this in its place.
    """

    dataloader: Any  # A weak proxy: dropping the DataLoader must end its persistent workers.
    index_sampler: Any  # The batch sampler if `batched`, and otherwise the sampler.
    batched: bool

    def __getattr__(self, name: str) -> Any:
        return self.index_sampler if name == "_index_sampler" else getattr(self.dataloader, name)

    @property
    def is_iterable(self) -> bool:
        return isinstance(self.dataset, IterableDataset)

    @property
    def has_custom_sampler(self) -> bool:
        """If so, it may draw from any global generator. torch's own draw only from torch's."""
        samplers = nested_samplers(self.index_sampler)
        return not self.is_iterable and not all(map(is_torch_sampler, samplers))
