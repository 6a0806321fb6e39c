"""CodeGeeX's nested checkpoint, whole or as one file for each tensor rank."""

from collections.abc import Collection, Iterable
from typing import Any

from ckptflow.base.errors import CkptflowError, join_first_few
from ckptflow.containers import pickling, read_tree
from ckptflow.containers.state_dict import children, flatten
from ckptflow.containers.unpickling import unpickle
from ckptflow.families.codegeex import TOP, CodeGeeX
from ckptflow.layouts.base import (
    Items,
    Layout,
    Package,
    ParsedFiles,
    by_file,
    numbered,
    one_file,
    require_ranks,
)
from ckptflow.layouts.checkpoint import Description, Options
from ckptflow.layouts.measuring import measure
from ckptflow.layouts.megatron.folders import TRACKER
from ckptflow.layouts.table import Entry, expand, place_by_tensor_rank
from ckptflow.model.rule import (
    COLUMNS,
    ROWS,
    Rule,
    Table,
    in_component,
    with_biases,
    with_prefix,
)
from ckptflow.model.settings import Settings
from ckptflow.storage import Place
from ckptflow.storage.files import check_nesting, read_text

FILE = "mp_rank_{:02d}_model_states.pt"
_MODEL = "module/language_model/"  # a slash is a level of nesting
_BLOCK = with_biases(
    {
        "input_layernorm.weight": Rule("attention_norm"),
        "attention.query.weight": Rule("q", ROWS),
        "attention.key.weight": Rule("k", ROWS),
        "attention.value.weight": Rule("v", ROWS),
        "attention.dense.weight": Rule("o", COLUMNS),
        "post_attention_layernorm.weight": Rule("mlp_norm"),
        "mlp.dense_h_to_4h.weight": Rule("up", ROWS),
        "mlp.dense_4h_to_h.weight": Rule("down", COLUMNS),
    }
)
_OUTER = {
    "embedding/word_embeddings/weight": Rule("embed", ROWS),
    "embedding/position_embeddings/weight": Rule("positions"),
    "topQueryEmbedding/top_query_embeddings/weight": Rule("top_positions", ROWS),
    **with_biases({"transformer/final_layernorm.weight": Rule("final_norm")}),
}
TABLE = {
    **with_prefix(_MODEL, _OUTER),
    **with_prefix(_MODEL + "transformer/layers.{layer}.", _BLOCK),
    **in_component(TOP, _BLOCK, _MODEL + "transformer/topQueryLayer."),
}


class CodeGeeXLayout(Layout):
    name = "codegeex"
    group = "codegeex"
    architectures = (CodeGeeX,)
    option_names = ("tp",)
    supported_settings = frozenset(
        {"num_layers", "hidden_size", "ffn_size", "vocab_size", "context_length"}
    )
    sidecar_settings = frozenset({"num_heads"})

    def table(self, arch: CodeGeeX, options: Options) -> Table:
        return TABLE

    def entries(self, arch: CodeGeeX, options: Options) -> Iterable[Entry]:
        return expand(self.rules(arch, options), arch, options, place_by_tensor_rank(FILE))

    def find(self, folder: Place) -> list[Place]:
        if (folder / TRACKER).is_file():
            step = read_text(folder / TRACKER).strip()
            if step.isdecimal() and (folder / f"global_step{step[:20]}").is_dir():
                folder /= f"global_step{step}"
        return numbered(folder, FILE)

    def recognizes(self, keys: Collection[str]) -> bool:
        return "language_model.topQueryEmbedding.top_query_embeddings.weight" in keys

    def read(self, files: list[Place], root: Place, known: Settings) -> ParsedFiles:
        """Read the rank files, keeping the plain values saved beside the model to write back."""
        trees = [children(read_tree(path)) or {} for path in files]
        ranks = [
            dict(flatten({"module": tree.get("module", tree)}, path, "/"))
            for tree, path in zip(trees, files, strict=True)
        ]
        query = ranks[0].get(_MODEL + "transformer/topQueryLayer.attention.query.weight")
        if query and len(query.shape) == 2 and query.size:
            shard_rows, hidden_size = query.shape  # a shard has hidden_size / TP rows
            require_ranks(files, hidden_size // shard_rows)
        others = {k: v for k, v in trees[0].items() if k not in ("module", "language_model")}
        plain = {key: value for key, value in others.items() if _is_plain_data({key: value})}
        dropped = [key for key in others if key not in plain and isinstance(key, str)]
        return ParsedFiles(
            architecture_class=CodeGeeX,
            stored={FILE.format(rank): {**tensors} for rank, tensors in enumerate(ranks)},
            measured=measure(TABLE, CodeGeeX, ranks[0], len(files)),
            options=Options(tp=len(files)),
            extras=pickling.dumps(plain),
            notes=[f"Skipped {join_first_few(dropped)}: not plain values."] if dropped else [],
        )

    def optional_settings(self, options: Options) -> frozenset[str]:
        return frozenset({"num_heads"} if options.tp == 1 else ())

    def package(self, description: Description, options: Options, items: Items) -> Package:
        """Plan a file for each TP rank, each with the values saved beside the source's model."""
        saved_values: dict[Any, Any] = {}
        if description.attachments.extras:
            saved_values, _end_offset = unpickle(description.attachments.extras)
        if "mp_world_size" in saved_values:  # DeepSpeed's record of the split
            saved_values["mp_world_size"] = options.tp
        extras = pickling.pairs(saved_values)
        return Package(
            [
                one_file(name, "torch", rank_items, extras=extras)
                for name, rank_items in by_file(items).items()
            ]
        )


def _is_plain_data(value: Any) -> bool:
    """Return whether a value has only dicts, lists, tuples and scalars, and is small to copy."""
    try:
        check_nesting(value, "a value")
    except CkptflowError:
        return False
    pending, text_length = [value], 0
    while pending:
        value = pending.pop()
        if type(value) is dict:
            pending += [*value, *value.values()]
        elif type(value) in (list, tuple):
            pending += value
        elif type(value) not in (str, int, float, bool, type(None)):
            return False
        text_length += len(value) if isinstance(value, str) else 0
    return text_length < 1 << 24  # a pickle can repeat one long string many times in a few bytes
