"""The receives that have been started on one lane.

A lane fills only a tensor of the message's exact size, and offers a message that did not fit to the
next receive. On gloo, a shorter message fills the start of the first. So a receive counts as filled
only once those before it are, and after a misfit the messages are dealt again.
"""

import contextlib
from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

import torch

import tensorduct as td

from .._native import Flat
from ._slots import Slot

_GLANCE = 1.0
"""The seconds in which a message that is known to be there must show."""


class _Attempt(NamedTuple):
    slot: Slot
    into: torch.Tensor
    work: td.Work[td.Message]


class Line:
    """Its owner locks it."""

    def __init__(self, lane: td.Lane) -> None:
        self._lane = lane
        self._attempts: deque[_Attempt] = deque()

    def __len__(self) -> int:
        return len(self._attempts)

    def __iter__(self) -> Iterator[Slot]:
        return (attempt.slot for attempt in self._attempts)

    def start(self, slot: Slot, into: torch.Tensor) -> None:
        try:
            with slot.on_its_stream():
                self._attempts.append(_Attempt(slot, into, self._lane.irecv(into=Flat(into))))
        except Exception as error:
            slot.fail(error)

    def first_work(self) -> td.Work[td.Message]:
        return self._attempts[0].work

    def stop(self, slot: Slot) -> bool:
        """Takes a receive out, unless it has its outcome."""
        index = next(i for i, each in enumerate(reversed(self._attempts)) if each.slot is slot)
        is_stopped = self._attempts[-1 - index].work.cancel()
        if is_stopped:
            del self._attempts[-1 - index]
        return is_stopped

    def fills(self, slot: Slot) -> bool:
        """As `settle`, if this receive is the first and has its message. Says whether it was."""
        first, _, work = self._attempts[0]
        if first is not slot or not work._op.has_succeeded():
            return False
        slot.is_filled = True
        self._attempts.popleft()
        return True

    def settle(self) -> td.Mismatch | None:
        """Gives slots their outcomes, in order, up to one that is pending or did not fit."""
        while self._attempts and self._attempts[0].work.done():
            slot, _, work = self._attempts[0]
            try:
                work.wait()
                slot.is_filled = True
            except td.Mismatch as misfit:
                return misfit
            except td.Error as error:
                slot.fail(error)
            self._attempts.popleft()
        return None

    def deal_again(self, misfit: td.Mismatch) -> None:
        """Moves what later receives took to the earlier ones that it fits, and starts the rest."""
        attempts, self._attempts = self._attempts, deque()
        taken: deque[torch.Tensor] = deque()
        # From the back, or a later one could take the message that an earlier one has let go.
        for slot, into, work in reversed(attempts):
            with contextlib.suppress(td.Error), slot.on_its_stream():
                if not work.cancel():
                    work.wait()
                    taken.appendleft(into.data.view(-1).to("cpu", copy=True))
        for index, (slot, into, _) in enumerate(attempts):
            if taken:
                if _fill(slot, taken[0]):
                    taken.popleft()
            elif index:
                self.start(slot, slot.room)
            else:
                part = self._part_for_next(slot)
                if part is None or (part.dtype, part.nbytes) == (into.dtype, into.nbytes):
                    slot.fail(misfit)
                else:
                    self.start(slot, part)

    def _part_for_next(self, slot: Slot) -> torch.Tensor | None:
        with contextlib.suppress(td.Error), self._lane.recv_descriptor(_GLANCE) as head:
            return slot.part_for(getattr(torch, head.specs[0].dtype), head.specs[0].nbytes)
        return None


def _fill(slot: Slot, message: torch.Tensor) -> bool:
    part = slot.part_for(message.dtype, message.nbytes)
    if part is None:
        shapes = [f"{each.dtype} [{each.numel()}]" for each in (message, slot.room)]
        slot.fail(td.Mismatch("the message is {}, but the tensor is {}".format(*shapes)))
        return False
    with torch.inference_mode(), slot.on_its_stream():
        part.copy_(message)
    slot.is_filled = True
    return True
