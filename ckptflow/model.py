"""The values that pass from one step to the next. All of them are small and encode as JSON."""

from typing import Any, Literal

import msgspec
from msgspec import Struct

from ckptflow.errors import CkptflowError
from ckptflow.families import AnyArchitecture
from ckptflow.families.base import Architecture, Facts
from ckptflow.files import Stamp
from ckptflow.tensors.recipes import Tensor

RECORD = "ckptflow.json"
SUMS = "SHA256SUMS"
MANIFEST = "conversion.json"

RotaryOrder = Literal["halves", "pairs"]
# rank file ("" if there are no ranks) -> key -> tensor
StoredTensors = dict[str, dict[str, Tensor]]


class Options(Struct, frozen=True, kw_only=True, omit_defaults=True, forbid_unknown_fields=True):
    """How a model lies in a layout. Users set some for a target; a reader finds them all."""

    tp: int = 1
    pp: int = 1
    vpp: int = 1
    ep: int = 1
    first_stage_layers: int | None = None
    last_stage_layers: int | None = None
    embedding_split: Literal["vocab", "width"] | None = None
    norms: Literal["te", "local"] | None = None
    max_shard_size: int | None = None
    shards: int | None = None
    # The rest follow from the above and the architecture.
    padded_vocab: int | None = None
    stage_layers: tuple[int, ...] = ()  # of each virtual stage, in the order the model runs
    kv_copies: int = 1  # neighbouring ranks that hold the same KV head


class SideFile(Struct, frozen=True, omit_defaults=True):
    """A file that travels with the weights: a copy, a text, or a tiktoken vocabulary to convert."""

    path: str = ""
    sha256: str = ""  # of a copy
    text: str = ""
    from_tiktoken: bool = False


class Cargo(Struct, frozen=True, kw_only=True):
    """What travels with the weights without describing them."""

    side_files: dict[str, SideFile] = {}
    hf_config: dict[str, Any] = {}  # keys of config.json that are no facts, such as token ids
    extras: bytes = b""  # CodeGeeX's other top-level keys, pickled
    random_weights: bool = False


class Description(Struct, frozen=True, kw_only=True):
    """A checkpoint, less its tensors."""

    path: str
    layout: str
    arch: AnyArchitecture
    options: Options = Options()
    cargo: Cargo = Cargo()
    files: dict[str, Stamp] = {}  # those that hold weights
    assumed: list[str] = []  # facts that nothing stated, and that have a fair default
    unstated: list[str] = []  # facts that nothing stated, and that hold a placeholder
    no_family: str = ""  # why, for a model of no known family
    notes: list[str] = []
    warnings: list[str] = []

    def require_stated(self, but: frozenset[str] = frozenset()) -> None:
        if lacking := [fact for fact in self.unstated if fact not in but]:
            raise CkptflowError(lacking_facts(self.path, lacking))


class Checkpoint(Struct, frozen=True):
    """Tensors under the layout's own names."""

    about: Description
    stored: StoredTensors


class Replica(Struct, frozen=True, array_like=True):
    """Bytes that a checkpoint holds twice."""

    name: str
    where: str
    original: Tensor
    copy: Tensor
    must_equal: str = ""  # the message if they differ at all; without it, they may drift a little


class Model(Struct, frozen=True):
    """Logical tensors: whole, unfused and unpadded."""

    about: Description
    tensors: dict[str, Tensor]
    rotary: RotaryOrder = "halves"
    replicas: list[Replica] = []
    padding: dict[str, Tensor] = {}


def facts_of(arch: Architecture) -> Facts:
    facts: Facts = msgspec.to_builtins(arch)
    return {name: value for name, value in facts.items() if name not in ("family", "tensors")}


_HINTS = {
    "vocab_size": "the size before padding; source.tokenizer=DIR can give it too",
    "rope_factor": "8 for Llama 3.1 and 3.3, 32 for Llama 3.2 1B and 3B",
}


def lacking_facts(path: str, facts: list[str]) -> str:
    keys = [f"model.{f}=..." + (f" ({_HINTS[f]})" if f in _HINTS else "") for f in facts]
    return (
        f"{path} does not state {', '.join(facts)}. "
        f"Choose a preset with model=NAME, or set {', '.join(keys)}."
    )
