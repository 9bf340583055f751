"""Importing this registers the Ray Direct Transport `"tensorduct"`.

    @ray.method(tensor_transport="tensorduct")

An actor publishes the tensors that it returns, in place, and whoever gets the object reads them.
A few small ones travel in Ray's own message instead.
"""

import contextlib
import functools
import os
import secrets
import threading
import time
from dataclasses import dataclass
from typing import Any

import ray
import torch
from ray.experimental import (
    CommunicatorMetadata,
    TensorTransportManager,
    TensorTransportMetadata,
    internal_kv,
    register_tensor_transport,
)
from ray.experimental.rdt.tensor_transport_manager import FetchRequest

from . import _ray_enclosed
from ._context import Context
from ._errors import Cancelled, Closed, PeerLost, Timeout
from ._message import Snapshot
from ._publish import Publication, Publisher, Subscriber
from ._work import Work

__all__ = ["NAME", "Transport"]

NAME = "tensorduct"

_ANSWER = 5.0
"""An actor listens before it names an object, so one that takes this long to answer has gone."""
_MOST_SUBSCRIBERS = 1024


@dataclass
class _Whereabouts(TensorTransportMetadata):
    url: str = ""
    enclosed: list[bytes] | None = None


@dataclass
class _Fetch(FetchRequest):
    url: str
    subscriber: Subscriber
    work: Work[Snapshot]

    def __del__(self) -> None:
        self.work.cancel()


def _token() -> str:
    """The cluster's. Whoever can ask Ray for it can already run code on every node."""
    if token := os.environ.get("TENSORDUCT_TOKEN", "").strip():
        return token
    internal_kv._internal_kv_put(b"token", secrets.token_hex().encode(), False, namespace=NAME)
    return str(internal_kv._internal_kv_get(b"token", namespace=NAME).decode())


class Transport(TensorTransportManager):
    """Ray makes one in each process, and calls it from several threads."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._published: dict[str, Publication] = {}
        self._subscribers: dict[str, Subscriber] = {}
        self._awaited: dict[int, _Fetch] = {}
        self._cluster: object = None

    def _follow_the_cluster(self) -> None:
        """A driver may shut Ray down and start it again, with another token."""
        if (cluster := ray.get_runtime_context().get_node_id()) != self._cluster:
            self._cluster, self._published, self._subscribers = cluster, {}, {}
            self._context = Context(token=_token())
            vars(self).pop("_publisher", None)

    @functools.cached_property
    def _publisher(self) -> Publisher:
        host = ray.util.get_node_ip_address()
        return Publisher(f"tcp://{f'[{host}]' if ':' in host else host}:0", context=self._context)

    def tensor_transport_backend(self) -> str:
        return NAME.upper()

    @staticmethod
    def is_one_sided() -> bool:
        return True

    @staticmethod
    def can_abort_transport() -> bool:
        return True

    def actor_has_tensor_transport(self, actor: Any) -> bool:
        return True

    def get_communicator_metadata(
        self, src_actor: Any, dst_actor: Any, backend: str | None = None
    ) -> CommunicatorMetadata:
        return CommunicatorMetadata()

    def extract_tensor_transport_metadata(
        self, obj_id: str, rdt_object: list[Any]
    ) -> TensorTransportMetadata:
        layouts = [(tensor.shape, tensor.dtype) for tensor in rdt_object]
        if (enclosed := _ray_enclosed.pack(rdt_object)) is not None:
            return _Whereabouts(layouts, "cpu", enclosed=enclosed)
        with self._lock:
            self._follow_the_cluster()
            # A task that is tried again gives the tensors of its first try.
            if obj_id not in self._published:
                self._published[obj_id] = self._publisher.publish(obj_id, rdt_object)
            return _Whereabouts(layouts, rdt_object[0].device.type, self._publisher.url)

    def garbage_collect(
        self, obj_id: str, tensor_transport_meta: TensorTransportMetadata, tensors: list[Any]
    ) -> None:
        if (publication := self._published.pop(obj_id, None)) is not None:
            # At exit our calls end their thread. This one is Ray's, and would crash the process.
            with contextlib.suppress(SystemExit):
                publication.withdraw()

    def send_multiple_tensors(
        self,
        tensors: list[Any],
        tensor_transport_metadata: TensorTransportMetadata,
        communicator_metadata: CommunicatorMetadata,
    ) -> None:
        raise NotImplementedError("the transport is one-sided: its receivers read")

    def recv_multiple_tensors(
        self,
        obj_id: str,
        tensor_transport_metadata: TensorTransportMetadata,
        communicator_metadata: CommunicatorMetadata,
        target_buffers: list[Any] | None = None,
    ) -> list[Any]:
        arguments = obj_id, tensor_transport_metadata, communicator_metadata, target_buffers
        return self.wait_fetch_complete(self.fetch_multiple_tensors(*arguments))

    def fetch_multiple_tensors(
        self,
        obj_id: str,
        tensor_transport_metadata: TensorTransportMetadata,
        communicator_metadata: CommunicatorMetadata,
        target_buffers: list[Any] | None = None,
    ) -> FetchRequest:
        assert isinstance(tensor_transport_metadata, _Whereabouts)
        url, layouts = tensor_transport_metadata.url, tensor_transport_metadata.tensor_meta
        if (enclosed := tensor_transport_metadata.enclosed) is not None:
            return FetchRequest(obj_id, _ray_enclosed.unpack(enclosed, layouts, target_buffers))
        subscriber = self._subscriber(url)
        return _Fetch(obj_id, [], url, subscriber, subscriber.iread(obj_id, into=target_buffers))

    def _subscriber(self, url: str) -> Subscriber:
        with self._lock:
            self._follow_the_cluster()
            subscriber, context = self._subscribers.pop(url, None), self._context
        try:
            subscriber = subscriber or Subscriber(url, _ANSWER, context=context)
        except Timeout as error:
            raise PeerLost(f"the actor that made the object has gone: {error}") from None
        with self._lock:
            self._subscribers[url] = subscriber
            if len(self._subscribers) > _MOST_SUBSCRIBERS:
                del self._subscribers[next(iter(self._subscribers))]
        return subscriber

    def wait_fetch_complete(self, fetch_request: FetchRequest, timeout: float = -1) -> list[Any]:
        if not isinstance(fetch_request, _Fetch):
            return list(fetch_request.tensors)
        self._awaited[id(fetch_request)] = fetch_request
        try:
            tensors = _finish(fetch_request, None if timeout < 0 else timeout).values()
        except (PeerLost, Closed):
            self._subscribers.pop(fetch_request.url, None)
            raise
        finally:
            del self._awaited[id(fetch_request)]
        # Ray keeps its books by identity, so tied tensors must be objects of their own.
        seen: set[int] = set()
        own = []
        for tensor in tensors:
            own.append(tensor.detach() if id(tensor) in seen else tensor)
            seen.add(id(tensor))
        return own

    def abort_transport(self, obj_id: str, communicator_metadata: CommunicatorMetadata) -> None:
        for fetch in list(self._awaited.values()):
            if fetch.obj_id == obj_id:
                fetch.work.cancel()


def _finish(fetch: _Fetch, timeout: float | None) -> Snapshot:
    """Waits for as long as the object is there. Its actor's kernels may take any time."""
    deadline = None if timeout is None else time.monotonic() + timeout
    while deadline is None or deadline - time.monotonic() > 1:
        with contextlib.suppress(Timeout):
            return fetch.work.wait(1)
        try:
            fetch.subscriber.describe(fetch.obj_id, _ANSWER)
        except Timeout as error:
            if fetch.work.cancel():
                raise Cancelled(
                    f"the object has been freed, or its actor is stuck: {error}"
                ) from None
    return fetch.work.wait(deadline - time.monotonic())


register_tensor_transport(NAME, ["cpu", "cuda"], Transport, torch.Tensor)
