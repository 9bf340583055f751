"""A receive, as torch's callers hold it."""

from typing import Any

import torch

from ._errors import InvalidInput, for_torch
from ._inbox import Inbox
from ._mesh import Mesh
from ._slots import Slot
from ._transfer import Transfer


class Receive(Transfer):
    def __init__(
        self,
        tensor: torch.Tensor,
        peer: int | None,
        tag: int,
        mesh: Mesh,
        inbox: Inbox,
        options: Any,
    ) -> None:
        super().__init__("recvAnySource" if peer is None else "recv", tensor, options)
        self._mesh, self._inbox = mesh, inbox
        self._is_direct = tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg())
        if self._is_direct:
            room = tensor
        elif any(size > 1 and not step for size, step in zip(tensor.shape, tensor.stride())):
            raise InvalidInput("cannot receive into an expanded tensor, whose elements overlap")
        else:
            room = tensor.new_empty(tensor.shape)
        self._slot = Slot(room, self.stream, peer, tag, may_shrink=self._is_direct)
        inbox.post(self._slot)
        if self._slot.error is not None and peer is not None:
            raise for_torch(self._slot.error, self.describe())

    def describe(self) -> str:
        peer = self._slot.source if self._slot.sender is None else self._slot.sender
        name = "any rank" if peer is None else self._mesh.name_of(peer)
        return f"recv from {name} (tag {self._slot.tag})"

    def source_rank(self) -> int:
        """The sender's rank in the group, or -1 until it is known."""
        return -1 if self._slot.sender is None else self._slot.sender

    _source_rank = source_rank

    def _has_succeeded(self) -> bool:
        return self._inbox.fills_at_once(self._slot)

    def _await(self, seconds: float | None) -> bool:
        patience = self._group_timeout()
        has_ended = self._inbox.wait(self._slot, seconds or patience, patience)
        if self._slot.error is not None:
            raise for_torch(self._slot.error, self.describe())
        return has_ended

    def _poll(self) -> bool:
        return self._inbox.poll(self._slot)

    def _deliver(self) -> None:
        if self._is_direct:
            return
        # That is the one mode in which every tensor may be written to.
        with torch.inference_mode(), self._slot.on_its_stream():
            self._tensor.data.copy_(self._slot.room)
