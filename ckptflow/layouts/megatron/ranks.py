"""Megatron's ``torch`` format: one model_optim_rng.pt for each tensor, pipeline and expert rank."""

import itertools
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

from msgspec.structs import replace

from ckptflow.base import limits
from ckptflow.base.errors import CkptflowError
from ckptflow.containers import pickling, read_tree
from ckptflow.containers.alike_files import AlikeFiles
from ckptflow.containers.state_dict import children, flatten, strip_wrappers
from ckptflow.families import Clip, Decoder
from ckptflow.families.decoder import MTP
from ckptflow.layouts.base import (
    Items,
    Package,
    ParsedFiles,
    WeightFile,
    by_file,
    main_dtype,
    one_file,
    require_files,
    require_ranks,
)
from ckptflow.layouts.checkpoint import Description, Options, StoredTensors
from ckptflow.layouts.megatron import (
    arguments,
    folders,
    grid,
    hybrid,
    key_variants,
    launch,
    reading,
    splits,
    stack_keys,
    stack_launch,
    stacks,
    stages,
    tables,
    training_records,
)
from ckptflow.layouts.megatron.base import MegatronLayout
from ckptflow.layouts.megatron.grid import FILE, chunk_name, rank_file
from ckptflow.layouts.megatron.key_variants import LANGUAGE_MODEL
from ckptflow.layouts.table import Entry, Placer, expand
from ckptflow.model.config import get_typed
from ckptflow.model.settings import Settings
from ckptflow.storage import Place
from ckptflow.tensors.recipes import Tensor, interned

_RANK_FOLDER = re.compile(r"mp_rank(_\d{2,3}){1,3}")
_EXPERT_BIAS = re.compile(r"\.mlp\.experts\..*linear_fc1\.bias")


class Megatron(MegatronLayout):
    name = "megatron"
    architectures = (Decoder, Clip)
    option_names = (*splits.OPTION_NAMES, "mtp_name", "norms", "iteration", "stack")

    def entries(self, arch: Decoder | Clip, options: Options) -> Iterable[Entry]:
        return expand(self.rules(arch, options), arch, options, _build_placer(arch, options))

    def build_key_renamer(self, arch: Decoder | Clip, options: Options) -> Callable[[str], str]:
        if isinstance(arch, Decoder):
            return stack_keys.build_rank_file_renamer(arch, options.stack)
        return super().build_key_renamer(arch, options)

    def find(self, folder: Place) -> list[Place]:
        ranks = sorted(folders.iteration_folder(folder).iterdir())
        return [
            rank / FILE for rank in ranks if _RANK_FOLDER.fullmatch(rank.name) and rank.is_dir()
        ]

    def recognizes(self, keys: Collection[str]) -> bool:
        return any(".self_attention.linear_proj.weight" in key for key in keys)

    def common_state(self, files: list[Place]) -> tuple[dict[Any, Any], Place]:
        folder = files[0].parent
        in_a_rank = _RANK_FOLDER.fullmatch(folder.name)
        return children(read_tree(files[0])) or {}, folder.parent if in_a_rank else folder

    def read(self, files: list[Place], root: Place, known: Settings) -> ParsedFiles:
        first_state, folder = self.common_state(files)
        args = training_records.read_args(first_state)
        options, paths = _detect_parallel_sizes(files, args, first_state)
        experts = get_typed(args, "num_experts", int, folder)
        experts = experts or get_typed(known, "num_experts", int, "model")
        local_experts = experts // options.ep
        is_unpaired = hybrid.has_unpaired_layers(_first_chunk(first_state), args)
        stored: StoredTensors = {}
        rank_files = AlikeFiles()
        for name, path in paths.items():
            state = first_state if path == files[0] else children(rank_files.read_tree(path)) or {}
            stored[name] = dict(_model_tensors(state, path, options, local_experts, is_unpaired))
        is_tied = args.get("untie_embeddings_and_output_weights") is False
        if is_tied and first_state.get("iteration"):  # saved by training, and not by a converter
            _replace_unused_heads(stored, options)
        chunks = _first_rank_of_each_stage(stored, options)
        mtp_stages = [
            stage
            for stage, chunk in enumerate(chunks)
            if any(key.startswith("mtp.") for key in chunk)
        ]
        options = replace(
            options,
            norms=tables.detect_norms(key for chunk in chunks for key in chunk),
            stage_layers=tuple(map(_count_layers, chunks)),
            mtp_stage=mtp_stages[0] if mtp_stages else None,
        )
        if "class_token" in chunks[0]:
            parsed = reading.parse_clip(stored, chunks[0], args, options)
        else:
            is_wrapped = any(LANGUAGE_MODEL in str(key) for key in _first_chunk(first_state))
            found = reading.FoundFiles(
                folder, root, args, is_torch_dist=False, is_wrapped=is_wrapped
            )
            parsed = reading.parse_decoder(stored, chunks, options, found)
        parsed.notes += reading.training_notes(first_state)
        return parsed

    def complete_options(self, arch: Decoder | Clip, options: Options) -> Options:
        if isinstance(arch, Clip) and options.pp > 1:
            raise CkptflowError(
                "Megatron keeps CLIP's vision encoder on one stage. Leave target.pp at 1."
            )
        stack = stacks.STACKS.get(options.stack or "")
        is_hybrid = isinstance(arch, Decoder) and hybrid.is_needed(arch)
        if (is_hybrid or (stack and not stack.is_megatron_lm)) and MTP in arch.components:
            options = replace(options, mtp_name=options.mtp_name or "mtp_model_layer")
        return self.complete_split(arch, options)

    def package(self, description: Description, options: Options, items: Items) -> Package:
        arch, dtype = description.arch, main_dtype(items)
        assert isinstance(arch, Decoder | Clip)
        args = arguments.build_args(arch, options, dtype, "torch")
        weights = _plan_rank_files(arch, options, items, arguments.common_state(args, options))
        package = Package(weights, folders.tracker_file(options.iteration))
        if isinstance(arch, Clip):
            package.notes = [vision_encoder_note(arch, options)]
        elif options.stack:
            stack_launch.complete_package(package, description, dtype, is_torch_dist=False)
        else:
            package.launch_flags = launch.flags(args, options, description.attachments)
            package.warnings, package.notes = launch.warnings(arch, options), launch.notes(arch)
        if MTP in arch.components and not options.mtp_name:
            package.warnings.append(
                "Newer Megatrons, such as 0.21, would not find the MTP layer in these files. "
                "For those, set target.mtp_name=mtp_model_layer, or use target=megatron_dist."
            )
        return package


def _plan_rank_files(
    arch: Decoder | Clip, options: Options, items: Items, common: dict[str, Any]
) -> list[WeightFile]:
    """Plan each rank's file. ``common`` is what Megatron saves beside the weights."""
    folder, weights, files = folders.iteration_name(options.iteration), [], by_file(items)
    te_weight = tables.te_weight_pattern(arch, options.stack)
    for name in grid.rank_files(options):
        tensors_of_rank = files.get(name, [])
        chunks_with_tensors = {item.key[0] for _, item in tensors_of_rank}
        chunks = (chunk_name(options, number) for number in range(options.vpp))
        empty_chunks: dict[str, Any] = {
            chunk: {} for chunk in chunks if chunk not in chunks_with_tensors
        }
        entries = (entry for entry, _ in tensors_of_rank)
        states = tables.list_extra_states(te_weight, entries, options.norms)
        if isinstance(arch, Decoder) and (options.stack or hybrid.is_needed(arch)):
            tensors_of_rank, states = stack_keys.rename_in_rank_file(
                arch, options.stack, tensors_of_rank, states
            )
        more = {
            "nones": tables.as_key_paths(states),
            "extras": interned(pickling.pairs(common | empty_chunks)),
        }
        weights.append(one_file(f"{folder}/{name}", "torch", tensors_of_rank, **more))
    return weights


def _build_placer(arch: Decoder | Clip, options: Options) -> Placer:
    """Return the function that gives the rank files and the keys of one TP shard of a tensor."""
    stage_and_index, last_stage = stages.routes(options.stage_layers), len(options.stage_layers) - 1
    has_mtp = bool(getattr(arch, "mtp_layers", 0))
    mtp_stage = last_stage if options.mtp_stage is None else options.mtp_stage
    experts_per_rank = getattr(arch, "num_experts", 0) // options.ep
    # By TP shard and EP rank (None outside the experts): the TP and EP ranks that store it.
    ranks_by_shard: dict[tuple[int, int | None], list[tuple[int, int]]] = defaultdict(list)
    for tp, ep in grid.ranks_of_a_stage(options):
        ranks_by_shard[tp, None].append((tp, ep))
        ranks_by_shard[tp % options.expert_tp, ep].append((tp, ep))

    def outer_stages(key: str) -> set[int]:
        """Return the stages that have a tensor which is outside the layers."""
        if key.startswith("embedding."):  # MTP embeds the next token itself
            return {0, mtp_stage} if has_mtp else {0}
        # With MTP the final norm is on the last layer's stage, even if source.skip dropped MTP.
        if key.startswith("decoder.") and (has_mtp or options.mtp_stage is not None):
            stage_of_last_layer, _ = stage_and_index[-1]
            return {stage_of_last_layer}
        return {last_stage} if key.startswith(("decoder.", "output_layer.")) else {0}

    def place(template: str, numbers: dict[str, int], shard: int) -> Iterator[tuple[str, str]]:
        local, expert_rank = dict(numbers), None
        if options.stack and stacks.VISION_KEY.match(template):
            on_stages = {0}
        elif "layer" not in numbers:
            on_stages = outer_stages(template)
        elif numbers["layer"] < arch.num_layers:
            stage, local["layer"] = stage_and_index[numbers["layer"]]
            on_stages = {stage}
        else:
            on_stages = {mtp_stage}
            local["layer"] -= arch.num_layers
        if "expert" in numbers:
            expert_rank, local["expert"] = divmod(numbers["expert"], experts_per_rank)
        for chunk, pp in (divmod(stage, options.pp) for stage in sorted(on_stages)):
            key = f"{chunk_name(options, chunk)}/{template.format_map(local)}"
            for tp, ep in ranks_by_shard[shard, expert_rank]:
                yield rank_file(options, tp, pp, ep), key

    return place


def vision_encoder_note(arch: Clip, options: Options) -> str:
    return (
        f"The files do not configure Megatron's CLIPViTModel. Build it with TP {options.tp}, "
        f"{arch.num_heads} heads, {arch.activation}, epsilon {arch.norm_eps:g}, no attention mask "
        f"and {options.norms} norm names."
    )


def _detect_parallel_sizes(
    files: list[Place], args: dict[str, Any], state: dict[Any, Any]
) -> tuple[Options, dict[str, Place]]:
    """Return the parallel sizes, and the path of every rank file that they call for."""
    names = ("tensor", "pipeline", "expert")
    tp, pp, ep = (get_typed(args, f"{name}_model_parallel_size", int, files[0]) for name in names)
    if min(tp, pp, ep) < 0:
        raise CkptflowError(f"{files[0]} has a negative parallel size in its args.")
    vpp = sum(isinstance(key, str) and bool(re.fullmatch(r"model\d+", key)) for key in state) or 1
    if not _RANK_FOLDER.fullmatch(files[0].parent.name):  # a lone file
        require_ranks(files, (tp or 1) * (pp or 1) * (ep or 1))
        return Options(vpp=vpp), {rank_file(Options(), 0, 0, 0): files[0]}
    # Folders are named mp_rank_TP[_PP][_EP], which gives the sizes that args lack.
    numbers = [[int(n) for n in path.parent.name.split("_")[2:]] for path in files]
    from_names = [max(column) + 1 for column in itertools.zip_longest(*numbers, fillvalue=0)]
    # A lone suffix is the PP rank, unless the args say that EP is above 1.
    if len(from_names) == 2 and ep > 1:
        from_names.insert(1, 1)
    named_tp, named_pp, named_ep = [*from_names, 1, 1][:3]
    options = Options(tp=tp or named_tp, pp=pp or named_pp, ep=ep or named_ep, vpp=vpp)
    etp = get_typed(args, "expert_tensor_parallel_size", int, files[0])
    # Experts with biases are never split, which shows even where there are no args.
    has_expert_biases = any(
        _EXPERT_BIAS.search(str(key)) for key in children(state.get("model")) or ()
    )
    etp = 1 if has_expert_biases else etp
    if (has_expert_biases or args.get("num_experts")) and etp and etp != options.tp:
        if etp < 0 or options.tp % etp:
            raise CkptflowError(
                f"{files[0]} has an expert tensor parallel size that does not divide its TP of "
                f"{options.tp}, so its ranks overwrote each other. Save it as torch_dist."
            )
        options = replace(options, etp=etp)
    limits.enforce("The number of ranks", options.tp * options.pp * options.ep, 16 * limits.REPEATS)
    # With an expert TP of its own, Megatron may save fewer rank files than it loads.
    savers = replace(options, only_savers=True)
    if options.etp and len(files) <= len(grid.rank_files(savers)):
        options = savers
    folder = files[0].parent.parent
    paths = {name: folder / name for name in grid.rank_files(options)}
    require_files(folder, paths.values())
    require_ranks(files, len(paths))
    return options, paths


def _replace_unused_heads(stored: StoredTensors, options: Options) -> None:
    """Replace, in place, a tied head on MTP's stage with that stage's embedding.

    Megatron uses the embedding there, but also saves a head that is never trained.
    """
    if options.pp <= 1:
        return
    last = chunk_name(options, options.vpp - 1)
    head, embedding = f"{last}/{tables.HEAD}", f"{last}/{tables.EMBEDDING}"
    for tensors in stored.values():
        has_both = head in tensors and embedding in tensors
        if has_both and tensors[head].shape == tensors[embedding].shape:  # not a classifier's head
            tensors[head] = tensors[embedding]


def _first_rank_of_each_stage(stored: StoredTensors, options: Options) -> list[dict[str, Tensor]]:
    """Return each stage's tensors on its first rank, in running order, without chunk prefixes."""
    chunks = []
    for chunk, pp in itertools.product(range(options.vpp), range(options.pp)):
        prefix = f"{chunk_name(options, chunk)}/"
        tensors_of_rank = stored[rank_file(options, 0, pp, 0)]
        chunks.append(
            {k.removeprefix(prefix): t for k, t in tensors_of_rank.items() if k.startswith(prefix)}
        )
    return chunks


def _model_tensors(
    state: dict[Any, Any], path: Place, options: Options, local_experts: int, is_unpaired: bool
) -> Iterator[tuple[str, Tensor]]:
    """Yield the key and tensor of each weight in one rank file, over all its virtual chunks."""
    version = state.get("checkpoint_version", 3.0)
    if not isinstance(version, int | float) or version < 2:
        raise CkptflowError(f"{path} has a checkpoint_version below 2, with another QKV order.")
    for chunk in (chunk_name(options, number) for number in range(options.vpp)):
        if (saved := children(state.get(chunk))) is None:
            raise CkptflowError(f"{path} has no '{chunk}' entry, so it holds no Megatron model.")
        weights = {key: value for key, value in saved.items() if "_extra_state" not in str(key)}
        tensors = key_variants.normalize_keys(
            strip_wrappers(flatten(weights, path), path), local_experts, is_unpaired
        )
        yield from ((interned(f"{chunk}/{key}"), tensor) for key, tensor in tensors.items())


def _first_chunk(state: dict[Any, Any]) -> dict[Any, Any]:
    return children(state.get("model", state.get("model0"))) or {}


def _count_layers(tensors: dict[str, Tensor]) -> int:
    """Return the number of layers that one stage has."""
    pattern = re.compile(r"decoder\.layers\.(\d{1,4})\.")
    return 1 + max((int(match[1]) for match in map(pattern.match, tensors) if match), default=-1)
