"""``python -m benchmarks.many_ranks FOLDER`` saves a tiny Llama and its Adam state over 128 ranks.

One process plays every rank, through torch's own planner and writer.
"""

import pickle
import sys
from typing import Any

import torch
from torch.distributed.checkpoint.default_planner import DefaultSavePlanner
from torch.distributed.checkpoint.filesystem import FileSystemWriter
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    MetadataIndex,
    TensorProperties,
)
from torch.distributed.checkpoint.planner import SavePlan, TensorWriteData, WriteItem, WriteItemType
from transformers import LlamaConfig, LlamaForCausalLM

RANKS = 128


class _Planner(DefaultSavePlanner):
    def resolve_data(self, write_item: WriteItem) -> torch.Tensor:
        assert write_item.tensor_data
        return torch.randn(write_item.tensor_data.chunk.sizes)


def _sent(value: Any) -> Any:
    """Return a value as it arrives from another rank, sharing no object with the rest."""
    return pickle.loads(pickle.dumps(value))


def _plan_of_rank(shapes: dict[tuple[str, ...], torch.Size], rank: int) -> SavePlan:
    items = []
    for path, shape in shapes.items():
        key, rows = ".".join(path), shape[0] // RANKS
        offsets = torch.Size([rank * rows, *[0] * (len(shape) - 1)])
        chunk = ChunkStorageMetadata(offsets, torch.Size([rows, *shape[1:]]))
        data = TensorWriteData(chunk, TensorProperties(torch.float32), shape)
        items.append(WriteItem(MetadataIndex(key, offsets), WriteItemType.SHARD, tensor_data=data))
    return SavePlan(items, planner_data={".".join(path): path for path in shapes})


def main() -> None:
    folder = sys.argv[1]
    sizes = dict.fromkeys(("hidden_size", "intermediate_size", "vocab_size"), RANKS)
    config = LlamaConfig.from_dict(sizes | {"num_hidden_layers": 80, "num_attention_heads": 4})
    with torch.device("meta"):
        weights = LlamaForCausalLM(config).state_dict()
    shapes: dict[tuple[str, ...], torch.Size] = {}
    shapes |= {("model", key): tensor.shape for key, tensor in weights.items()}
    for moment in ("exp_avg", "exp_avg_sq"):
        shapes |= {("optimizer", "state", key, moment): each.shape for key, each in weights.items()}
    planner, writer = _Planner(), FileSystemWriter(folder, sync_files=False)
    writer.set_up_storage_writer(is_coordinator=True)
    config.save_pretrained(folder)
    plans = [_sent(_plan_of_rank(shapes, rank)) for rank in range(RANKS)]
    plans, metadata = planner.create_global_plan(plans)
    plans = writer.prepare_global_plan(plans)
    results = [_sent(writer.write_data(plan, planner).value()) for plan in plans]
    writer.finish(metadata, results)


if __name__ == "__main__":
    main()
