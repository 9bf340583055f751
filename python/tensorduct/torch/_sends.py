"""A group's sends."""

import threading
from typing import Any

import torch

import tensorduct as td

from .._native import Flat
from ._errors import Timeout, for_torch
from ._mesh import Mesh
from ._transfer import Transfer

_GRACE = 1.0
"""The seconds that sends nobody waited for are given to end, when their group is destroyed."""
_FEW = 64


class Outbox:
    """The sends that have not been seen to end, which must not hold up the group's end."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._lanes: dict[td.Work[None], tuple[int, int]] = {}
        """The rank and the tag of each."""
        self._latest: dict[tuple[int, int], td.Work[None]] = {}
        self._sweep_at = _FEW

    def add(self, work: td.Work[None], peer: int, tag: int) -> None:
        with self._lock:
            self._lanes[work], self._latest[peer, tag] = (peer, tag), work
            if len(self._lanes) >= self._sweep_at:
                for ended in [each for each in self._lanes if each.done()]:
                    self._remove(ended)
                self._sweep_at = max(_FEW, 2 * len(self._lanes))

    def remove(self, work: td.Work[None]) -> None:
        with self._lock:
            self._remove(work)

    def withdraw_if_latest(self, work: td.Work[None]) -> bool:
        """A send that has others behind it stays, or the peer would take the next one for it."""
        with self._lock:
            return work in self._latest.values() and work.cancel()

    def withdraw_all(self) -> None:
        with self._lock:
            works = list(self._lanes)
        for work in reversed(td.wait(works, _GRACE)[1]):
            work.cancel()

    def _remove(self, work: td.Work[None]) -> None:
        lane = self._lanes.pop(work, None)
        if lane is not None and self._latest.get(lane) is work:
            del self._latest[lane]


class Send(Transfer):
    def __init__(
        self, tensor: torch.Tensor, peer: int, tag: int, mesh: Mesh, outbox: Outbox, options: Any
    ) -> None:
        super().__init__("send", tensor, options)
        self._peer, self._tag, self._mesh, self._outbox = peer, tag, mesh, outbox
        try:
            dense = tensor if tensor.is_contiguous() else tensor.detach().contiguous()
            # Flat at both ends, because other back ends ask only for equal sizes.
            self._work = mesh.lane(peer, tag).isend(Flat(dense))
        except (td.Error, TypeError) as error:
            raise for_torch(error, self.describe()) from None
        outbox.add(self._work, peer, tag)

    def describe(self) -> str:
        return f"send to {self._mesh.name_of(self._peer)} (tag {self._tag})"

    def _has_succeeded(self) -> bool:
        return self._work._op.has_succeeded()

    def _await(self, seconds: float | None) -> bool:
        if seconds is not None:
            return self._ends_within(seconds)
        # The caller of a blocking send has no work to wait for again, and takes its tensor back.
        try:
            if self._ends_within(self._group_timeout()):
                return True
        except td.Error:
            raise
        except BaseException:
            self._outbox.withdraw_if_latest(self._work)
            raise
        if self._outbox.withdraw_if_latest(self._work):
            waited = self._group_timeout()
            raise Timeout(f"{self.describe()}: Timed out after {waited:g} s, and was withdrawn")
        return self._ends_within(0)

    def _ends_within(self, seconds: float) -> bool:
        try:
            self._work.wait(seconds)
        except td.Timeout:
            if not self._work.done():
                return False
            self._work.wait()
        return True

    def _poll(self) -> bool:
        return self._work.done()

    def _deliver(self) -> None:
        self._outbox.remove(self._work)
