"""What sends and receives have in common: the whole of torch's `Work`."""

import threading
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

import tensorduct as td

from ._errors import Error, Timeout, for_torch
from ._profiling import Span
from ._streams import Stream
from ._tracing import untraced


class Transfer(dist.Work):
    """A send or a receive. A subclass says how to wait for it."""

    def __init__(self, kind: str, tensor: torch.Tensor, options: Any) -> None:
        """`options` are gloo's, where torch keeps the group's timeout and changes it."""
        super().__init__()
        self._tensor, self._options = tensor, options
        self.stream = Stream(tensor.get_device()) if tensor.is_cuda else None
        self._span = Span(kind, tensor) if torch._C._autograd._profiler_enabled() else None
        self._lock = threading.Lock()
        self._has_ended = False
        self._error: Error | None = None
        self._future: torch.futures.Future[list[torch.Tensor]] | None = None

    def describe(self) -> str:
        """The operation and the other rank, for errors."""
        raise NotImplementedError

    def _has_succeeded(self) -> bool:
        """The short way to the usual end. If it says no, `_await` finds out more."""
        raise NotImplementedError

    def _await(self, seconds: float | None) -> bool:
        """Waits, for the group's timeout if `None`. Says whether it ended, or raises its error."""
        raise NotImplementedError

    def _poll(self) -> bool:
        """Whether `_await` would return at once."""
        raise NotImplementedError

    def _deliver(self) -> None:
        """Runs once, after a success."""

    def _group_timeout(self) -> float:
        return float(self._options._timeout.total_seconds())

    @untraced
    def wait(self, timeout: timedelta | float | None = None) -> bool:
        self._wait_for_end(timeout.total_seconds() if isinstance(timeout, timedelta) else timeout)
        if self._error is not None:
            raise self._error
        self.synchronize()
        return True

    @untraced
    def is_completed(self) -> bool:
        if not self._has_ended and self._poll():
            self._wait_for_end(None)
        return self._has_ended

    def is_success(self) -> bool:
        return self.exception() is None

    def exception(self) -> Error | None:
        return self._error if self.is_completed() else None

    def result(self) -> list[torch.Tensor]:
        self.wait()
        return [self._tensor]

    def synchronize(self) -> None:
        """Puts the current stream behind the one on which the transfer was started."""
        if self.stream is not None:
            self.stream.join()

    def block_current_stream(self) -> None:
        # A stream that waited for the peer would hang the device if the peer died.
        self.wait()

    @untraced
    def get_future(self) -> "torch.futures.Future[list[torch.Tensor]]":
        with self._lock:
            if self._future is None:
                devices: Any = [self._tensor.device] if self.stream else []
                started: torch.futures.Future[None] = torch.futures.Future(devices=devices)
                # Only an error that comes out of a callback is one for waiters in C++ too.
                self._future = started.then(lambda _: self.result())
                threading.Thread(target=started.set_result, args=(None,), daemon=True).start()
            return self._future

    def _wait_for_end(self, seconds: float | None) -> None:
        if self._has_ended:
            return
        try:
            # To torch, a timeout of zero is none.
            in_time = self._has_succeeded() or self._await(seconds or None)
        except td.Error as error:
            return self._end(error)
        if not in_time:
            waited = seconds or self._group_timeout()
            raise Timeout(f"{self.describe()}: Timed out after {waited:g} s")
        self._end(None)

    def _end(self, error: td.Error | None) -> None:
        with self._lock:
            if self._has_ended:
                return
            if error is None:
                self._deliver()
            else:
                self._error = (
                    error if isinstance(error, Error) else for_torch(error, self.describe())
                )
            self._has_ended = True
            if self._span is not None:
                self._span.end()
