"""A receive's place in the order of its group's receives."""

import contextlib
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch

import tensorduct as td

from ._streams import Stream


@dataclass(eq=False, slots=True, weakref_slot=True)
class Slot:
    room: torch.Tensor
    """Contiguous. Its shape does not count."""
    stream: Stream | None
    source: int | None
    """`None` for any."""
    tag: int
    may_shrink: bool
    """Whether a shorter message may fill the start of `room`."""
    number: int = 0
    sender: int | None = None
    error: td.Error | None = None
    is_filled: bool = False
    is_suspended: bool = False
    waiters: int = 0

    def has_ended(self) -> bool:
        return self.is_filled or self.error is not None

    def rivals(self, others: Iterable["Slot"]) -> list["Slot"]:
        """Those of `others` whose place in the order depends on this one's, in that order."""
        rivals = sorted((each for each in others if each.tag == self.tag), key=lambda s: s.number)
        if all(each.source is not None for each in [self, *rivals]):
            return [each for each in rivals if each.source == self.source]
        return rivals

    def part_for(self, dtype: torch.dtype, nbytes: int) -> torch.Tensor | None:
        """The start of `room`, as a tensor that takes such a message, if it fits.

        Gloo takes any bytes that fit. Unless one dtype is raw bytes, two give wrong numbers.
        """
        # `data` has a version counter of its own. Other back ends hide a receive from autograd.
        flat = self.room.data.view(-1)
        if (dtype, nbytes) == (self.room.dtype, self.room.nbytes):
            return flat
        if dtype != self.room.dtype and torch.uint8 not in (dtype, self.room.dtype):
            return None
        if not self.may_shrink or nbytes > self.room.nbytes:
            return None
        start = flat.view(torch.uint8)[:nbytes]
        return None if start.storage_offset() % dtype.itemsize else start.view(dtype)

    def on_its_stream(self) -> contextlib.AbstractContextManager[Any]:
        if self.stream is None or self.stream.is_current():
            return contextlib.nullcontext()
        return self.stream.as_current()

    def fail(self, error: Exception) -> None:
        if not isinstance(error, td.Error):
            error = (td.InvalidInput if isinstance(error, TypeError) else td.Error)(str(error))
        self.error = error.with_traceback(None)
