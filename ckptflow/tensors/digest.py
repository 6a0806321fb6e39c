"""The digest of one tensor: its dtype, its shape and the xxh3-128 of its bytes in row order."""

import xxhash

from ckptflow.tensors.dtypes import Array, as_bytes
from ckptflow.tensors.recipes import Tensor, interned

Digests = dict[Tensor, str]


class Digest:
    def __init__(self, tensor: Tensor) -> None:
        self._prefix = f"{tensor.dtype}[{','.join(map(str, tensor.shape))}]"
        self._state, self._bytes_left = xxhash.xxh3_128(), tensor.nbytes

    def update(self, block: Array) -> None:
        """Hash the next block. Padding after the end of the tensor is ignored."""
        data = as_bytes(block)[: self._bytes_left]
        self._state.update(data)
        self._bytes_left -= len(data)

    def text(self) -> str:
        text: str = interned(self._prefix + self._state.hexdigest())  # replicas share one string
        return text
