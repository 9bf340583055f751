"""Small host tensors as bytes in Ray's message, which saves publishing, reading and withdrawing."""

import ctypes
from typing import Any

import torch

_MOST_BYTES = 16 << 10
"""Ray's messages pass through the object's owner, which keeps them until the object is freed."""
_MOST_TENSORS = 16


def pack(tensors: list[Any]) -> list[bytes] | None:
    """Their values, or `None` if they are large, tied, or in any way unusual."""
    if len(tensors) > _MOST_TENSORS or not all(map(_is_plain, tensors)):
        return None
    starts = [tensor.data_ptr() for tensor in tensors if tensor.nbytes]
    if sum(tensor.nbytes for tensor in tensors) > _MOST_BYTES or len(set(starts)) < len(starts):
        return None
    dense = [tensor.detach().resolve_conj().resolve_neg().contiguous() for tensor in tensors]
    return [ctypes.string_at(tensor.data_ptr(), tensor.nbytes) for tensor in dense]


def unpack(values: list[bytes], layouts: list[Any], targets: list[Any] | None) -> list[Any]:
    """Ray has checked that the targets have these shapes and dtypes."""
    tensors = [torch.empty(shape, dtype=dtype, device="cpu") for shape, dtype in layouts]
    for tensor, value in zip(tensors, values, strict=True):
        ctypes.memmove(tensor.data_ptr(), value, min(len(value), tensor.nbytes))
    if targets is None:
        return tensors
    with torch.no_grad():
        return [target.copy_(tensor) for target, tensor in zip(targets, tensors, strict=True)]


def _is_plain(tensor: Any) -> bool:
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or not tensor.is_cpu:
        return False
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
        return False
    # A storage that was shrunk, as FSDP does, no longer holds its views.
    last = sum((count - 1) * step for count, step in zip(tensor.shape, tensor.stride()))
    needed = (tensor.storage_offset() + last + 1) * tensor.element_size()
    return bool(not tensor.numel() or needed <= tensor.untyped_storage().nbytes())
