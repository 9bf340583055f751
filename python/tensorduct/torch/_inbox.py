"""Matches a group's receives with messages, in the order of the calls.

         post            a message shows its source          it lands
    ──────┬──► QUEUED ──────────────────────────► STARTED ───────────► ended
          │     ▲  │                               ▲   │
          └─────│──│─── the source is named ───────┘   │
         waited │  ▼ timed out                         │
      for again SUSPENDED ◄────────────────────────────┘
                   └─► failed, if another receive is posted in its stead

A `Line` keeps one lane's receives in order. Only a receive from any source needs more: it waits on
a thread, and later ones of its tag queue behind it. That holds none of them up, because a message
that could end one of those would end the earlier one instead.

A receive that times out may be waited for again, or dropped and tried anew. Until the caller shows
which, it must take no message, and neither may those behind it.
"""

import contextlib
import itertools
import threading
import time
import weakref
from collections import deque
from dataclasses import dataclass

import tensorduct as td

from ._any_source import Search
from ._lines import Line
from ._mesh import Mesh
from ._slots import Slot

_FEW = 64


@dataclass(slots=True)
class _Queue:
    slots: deque[Slot]
    search: Search
    """For the first slot."""


class Inbox:
    """A group's receives. It holds nothing for a tag that has none."""

    def __init__(self, mesh: Mesh) -> None:
        self._mesh = mesh
        self._lock = threading.RLock()
        self._changed = threading.Condition(self._lock)
        self._numbers = itertools.count()
        self._queues: dict[int, _Queue] = {}
        self._lines: dict[tuple[int, int], Line] = {}
        """By sender and tag."""
        self._sweep_at = _FEW
        self._suspended: weakref.WeakSet[Slot] = weakref.WeakSet()
        self._turns = list(mesh.pipes)

    def post(self, slot: Slot) -> None:
        with self._lock:
            if self._suspended:
                for replaced in slot.rivals(self._suspended):
                    self._wake(replaced)
                    replaced.fail(td.Timeout("it timed out, and a later receive took its place"))
            slot.number = next(self._numbers)
            if slot.number >= self._sweep_at:
                self._sweep()
            self._enter(slot)

    def poll(self, slot: Slot) -> bool:
        """Whether the receive has ended."""
        with self._lock:
            self._resume(slot)
            self._settle(slot.sender, slot.tag)
            return slot.has_ended()

    def fills_at_once(self, slot: Slot) -> bool:
        """Ends a receive that is first on its lane and has its message. Says whether it did."""
        if slot.sender is None:
            return False
        with self._lock:
            line = self._lines.get(key := (slot.sender, slot.tag))
            if not line or not line.fills(slot):
                return False
            if not line:
                del self._lines[key]
            return True

    def wait(self, slot: Slot, seconds: float, patience: float) -> bool:
        """Gives a message `seconds` to begin and `patience` to land, and says whether it ended."""
        if self._wait(slot, seconds):
            return True
        # Otherwise a caller that waits in short steps would start a long message over for ever.
        with self._lock:
            has_begun = slot.has_ended() or (slot.is_suspended and self._has_message(slot))
        return has_begun and self._wait(slot, patience)

    def close(self, error: td.Error) -> None:
        """Fails the receives that are pending."""
        with self._lock:
            for tag in {*self._queues, *(tag for _, tag in self._lines)}:
                while slots := self._pending(tag):
                    self._suspend(slots)
            for slot in list(self._suspended):
                self._wake(slot)
                slot.fail(error)
            self._changed.notify_all()

    def _wait(self, slot: Slot, seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        with self._lock:
            slot.waiters += 1
        try:
            while work := self._next_work(slot, deadline):
                with contextlib.suppress(td.Error):
                    work.wait(max(deadline - time.monotonic(), 0))
                if not work.done():
                    break
        finally:
            with self._lock:
                slot.waiters -= 1
                if not slot.has_ended():
                    self._give_way(slot)
        return slot.has_ended()

    def _next_work(self, slot: Slot, deadline: float) -> td.Work[td.Message] | None:
        """What must end before `slot` can, or `None` if it has ended or its time is up."""
        with self._lock:
            self._resume(slot)
            while slot.sender is None and not slot.has_ended():
                if not self._changed.wait(deadline - time.monotonic()):
                    return None
            self._settle(slot.sender, slot.tag)
            if slot.sender is None or slot.has_ended():
                return None
            return self._lines[slot.sender, slot.tag].first_work()

    def _has_message(self, slot: Slot) -> bool:
        """Whether a message is there that no earlier receive would take."""
        if slot.rivals([*self._pending(slot.tag), *self._suspended])[0] is not slot:
            return False
        for source in self._mesh.pipes if slot.source is None else [slot.source]:
            with (
                contextlib.suppress(td.Error),
                self._mesh.lane(source, slot.tag).recv_descriptor(0),
            ):
                return True
        return False

    def _enter(self, slot: Slot) -> None:
        if slot.tag in self._queues:
            self._queues[slot.tag].slots.append(slot)
        elif slot.source is not None:
            self._start(slot, slot.source)
        else:
            try:
                threading.Thread(target=self._match, args=(slot.tag,), daemon=True).start()
            except RuntimeError as error:
                slot.fail(error)
            else:
                search = Search(self._mesh, slot.tag, self._turns)
                self._queues[slot.tag] = _Queue(deque([slot]), search)

    def _start(self, slot: Slot, sender: int) -> None:
        slot.sender = sender
        try:
            if (sender, slot.tag) not in self._lines:
                self._lines[sender, slot.tag] = Line(self._mesh.lane(sender, slot.tag))
            self._lines[sender, slot.tag].start(slot, slot.room)
        except td.Error as error:
            slot.fail(error)

    def _settle(self, sender: int | None, tag: int) -> bool:
        """Ends what has ended on a lane, and says whether its messages were dealt again."""
        if sender is None or (line := self._lines.get((sender, tag))) is None:
            return False
        is_dealt_again = False
        while misfit := line.settle():
            if tag in self._queues:
                # It would see a message that belongs to the line.
                self._queues[tag].search.stop()
            line.deal_again(misfit)
            is_dealt_again = True
        if not line:
            del self._lines[sender, tag]
        return is_dealt_again

    def _sweep(self) -> None:
        """Lets go of receives that nobody waits for."""
        for key in list(self._lines):
            self._settle(*key)
        self._sweep_at += max(_FEW, len(self._lines))

    def _pending(self, tag: int) -> list[Slot]:
        """A tag's receives that are started or queued, in order."""
        slots: list[Slot] = []
        for sender in self._mesh.pipes:
            self._settle(sender, tag)
            slots += self._lines.get((sender, tag), ())
        slots += self._queues[tag].slots if tag in self._queues else ()
        return sorted(slots, key=lambda slot: slot.number)

    def _give_way(self, first: Slot) -> None:
        """Suspends a receive and those behind it, unless another thread waits for one of them."""
        # One that could not be stopped has ended, or did not fit and has been started again.
        while True:
            slots = first.rivals(s for s in self._pending(first.tag) if s.number >= first.number)
            if not slots or first.has_ended() or any(slot.waiters for slot in slots):
                return
            self._suspend(slots)

    def _suspend(self, slots: list[Slot]) -> None:
        # From the back, or a later one could take the message that an earlier one has let go.
        for slot in reversed(slots):
            if slot.sender is None:
                queue = self._queues[slot.tag]
                if slot is queue.slots[0]:
                    queue.search.stop()
                queue.slots.remove(slot)
            elif not self._lines[slot.sender, slot.tag].stop(slot):
                continue
            slot.sender, slot.is_suspended = None, True
            self._suspended.add(slot)

    def _resume(self, slot: Slot) -> None:
        if slot.is_suspended:
            for rival in slot.rivals(self._suspended):
                self._wake(rival)
                self._enter(rival)

    def _wake(self, slot: Slot) -> None:
        slot.is_suspended = False
        self._suspended.discard(slot)

    def _match(self, tag: int) -> None:
        """Works through a tag's queue, on a thread of its own."""
        while looks := self._advance(tag):
            td.wait(looks, return_when="first")

    def _advance(self, tag: int) -> list[td.Work[td.Message]]:
        """Starts the receives that can be started, and gives what to wait for next."""
        with self._lock:
            queue = self._queues[tag]
            while queue.slots:
                slot = queue.slots[0]
                try:
                    sender = queue.search.sender() if slot.source is None else slot.source
                    if sender is None:
                        return list(queue.search.looks)
                    if self._settle(sender, tag):
                        continue
                    self._start(slot, sender)
                except Exception as error:
                    queue.search.stop()
                    slot.fail(error)
                queue.slots.popleft()
                self._changed.notify_all()
            del self._queues[tag]
            return []
