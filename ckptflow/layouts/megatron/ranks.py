"""Megatron's ``torch`` format: one model_optim_rng.pt for each tensor, pipeline and expert rank."""

import itertools
import re
from collections.abc import Collection, Iterable, Iterator
from typing import Any

from msgspec.structs import replace

from ckptflow.base import limits
from ckptflow.base.errors import CkptflowError
from ckptflow.containers import pickling, read_tree
from ckptflow.containers.state_dict import children, flatten, unwrapped
from ckptflow.families import Clip, Decoder
from ckptflow.families.base import Facts
from ckptflow.layouts.base import (
    Items,
    Package,
    ParsedFiles,
    by_file,
    main_dtype,
    one_file,
    require_files,
    require_ranks,
)
from ckptflow.layouts.checkpoint import Description, Options, StoredTensors
from ckptflow.layouts.configs import typed
from ckptflow.layouts.megatron import arguments, folders, reading, stacks, stages, tables
from ckptflow.layouts.megatron.base import MegatronLayout
from ckptflow.layouts.table import Entry, expand
from ckptflow.storage import Place
from ckptflow.tensors.recipes import Tensor, shared

FILE = "model_optim_rng.pt"
_RANK_FOLDER = re.compile(r"mp_rank(_\d{2,3}){1,3}")


def rank_file(options: Options, tp: int, pp: int, ep: int) -> str:
    folder = f"mp_rank_{tp:02d}"
    if options.pp > 1:
        folder += f"_{pp:03d}"
    if options.ep > 1:
        folder += f"_{ep:03d}"
    return f"{folder}/{FILE}"


def chunk_name(options: Options, chunk: int) -> str:
    return f"model{chunk}" if options.vpp > 1 else "model"


class Megatron(MegatronLayout):
    name = "megatron"
    families = (Decoder, Clip)
    settings = (
        "tp",
        "pp",
        "vpp",
        "ep",
        "first_stage_layers",
        "last_stage_layers",
        "norms",
        "iteration",
    )

    def entries(self, arch: Decoder | Clip, options: Options) -> Iterable[Entry]:
        routes = stages.routes(options.stage_layers)
        experts_each = getattr(arch, "num_experts", 0) // options.ep

        def place(template: str, index: dict[str, int], tp: int) -> Iterator[tuple[str, str]]:
            first = template == tables.EMBEDDING
            stage, local = (0 if first else len(options.stage_layers) - 1), dict(index)
            if "layer" in index:
                stage, local["layer"] = routes[index["layer"]]
            holders: Collection[int] = range(options.ep)
            if "expert" in index:
                holder, local["expert"] = divmod(index["expert"], experts_each)
                holders = [holder]
            chunk, pp = divmod(stage, options.pp)
            key = f"{chunk_name(options, chunk)}/{template.format_map(local)}"
            return ((rank_file(options, tp, pp, ep), key) for ep in holders)

        return expand(self.table(arch, options), arch, options, place)

    def find(self, folder: Place) -> list[Place]:
        ranks = sorted(folders.iteration_folder(folder).iterdir())
        return [
            rank / FILE for rank in ranks if _RANK_FOLDER.fullmatch(rank.name) and rank.is_dir()
        ]

    def claims(self, keys: Collection[str]) -> bool:
        return any(".self_attention.linear_qkv.weight" in key for key in keys)

    def common_state(self, files: list[Place]) -> tuple[dict[Any, Any], Place]:
        folder = files[0].parent
        in_a_rank = _RANK_FOLDER.fullmatch(folder.name)
        return children(read_tree(files[0])) or {}, folder.parent if in_a_rank else folder

    def read(self, files: list[Place], root: Place, known: Facts) -> ParsedFiles:
        first_state, folder = self.common_state(files)
        args = stacks.read_args(first_state)
        options, paths = _split(files, args, first_state)
        experts = typed(args, "num_experts", int, folder) or typed(
            known, "num_experts", int, "model"
        )
        local_experts = experts // options.ep
        stored: StoredTensors = {}
        for name, path in paths.items():
            state = first_state if path == files[0] else children(read_tree(path)) or {}
            stored[name] = dict(_model_tensors(state, path, options, local_experts))
        ranks = [stored[rank_file(options, 0, pp, 0)] for pp in range(options.pp)]
        prefixes = [f"{chunk_name(options, chunk)}/" for chunk in range(options.vpp)]
        first = {key.removeprefix(prefixes[0]): tensor for key, tensor in ranks[0].items()}
        options = replace(
            options,
            norms=tables.naming_of({key: t for rank in ranks for key, t in rank.items()}),
            stage_layers=tuple(_layer_count(rank, prefix) for prefix in prefixes for rank in ranks),
        )
        if "class_token" in first:
            found = reading.parse_clip(stored, first, args, options)
        else:
            found = reading.parse_decoder(stored, first, args, options, folder, root)
        found.notes += reading.training_notes(first_state)
        return found

    def complete_options(self, arch: Decoder | Clip, options: Options) -> Options:
        if isinstance(arch, Clip) and options.pp > 1:
            raise CkptflowError("Megatron keeps a CLIP tower on one stage. Leave target.pp at 1.")
        if problem := self.ep_problem(arch, options):
            sizes = range(1, getattr(arch, "num_experts", 0) + 2)
            valid = ", ".join(str(n) for n in sizes if not self.ep_problem(arch, Options(ep=n)))
            raise CkptflowError(f"target.ep={options.ep} {problem}. Valid sizes: {valid}.")
        return replace(
            options,
            norms=options.norms or "te",
            stage_layers=stages.stage_layers(arch.num_layers, options),
            padded_vocab=arguments.padded_vocab(arch.vocab_size, options.tp) or None,
        )

    def package(self, description: Description, options: Options, items: Items) -> Package:
        arch = description.arch
        assert isinstance(arch, Decoder | Clip)
        args = arguments.written_args(arch, options, main_dtype(items), "torch")
        extras = pickling.pairs(arguments.common_state(args, options))
        folder, weights = folders.iteration_name(options.iteration), []
        for name, held in by_file(items).items():
            states = tables.extra_states((entry.key for entry, _ in held), options.norms)
            weights.append(one_file(f"{folder}/{name}", "torch", held, nones=states, extras=extras))
        package = Package(weights, folders.tracker_file(options.iteration))
        if isinstance(arch, Decoder):
            package.launch_flags = arguments.launch_flags(args, options, description.attachments)
            package.warnings = arguments.launch_warnings(arch)
        else:
            package.notes = [tower_note(arch, options)]
        return package


def tower_note(arch: Clip, options: Options) -> str:
    return (
        f"The files do not configure Megatron's CLIPViTModel. Build it with TP {options.tp}, "
        f"{arch.num_heads} heads, {arch.activation}, epsilon {arch.norm_eps:g}, no attention mask "
        f"and {options.norms} norm names."
    )


def _split(
    files: list[Place], args: dict[str, Any], state: dict[Any, Any]
) -> tuple[Options, dict[str, Place]]:
    """The parallel sizes, and the path of every rank file that they call for."""
    names = ("tensor", "pipeline", "expert")
    tp, pp, ep = (typed(args, f"{name}_model_parallel_size", int, files[0]) for name in names)
    if min(tp, pp, ep) < 0:
        raise CkptflowError(f"{files[0]} has a negative parallel size in its args.")
    vpp = sum(isinstance(key, str) and bool(re.fullmatch(r"model\d+", key)) for key in state) or 1
    if not _RANK_FOLDER.fullmatch(files[0].parent.name):  # a lone file
        require_ranks(files, (tp or 1) * (pp or 1) * (ep or 1))
        return Options(vpp=vpp), {rank_file(Options(), 0, 0, 0): files[0]}
    numbers = [[int(n) for n in path.parent.name.split("_")[2:]] for path in files]
    seen = [max(column) + 1 for column in itertools.zip_longest(*numbers, fillvalue=0)]
    if len(seen) == 2 and (ep or 1) > 1:  # a lone suffix is the expert rank only if args say so
        seen.insert(1, 1)
    seen += [1, 1]
    options = Options(tp=tp or seen[0], pp=pp or seen[1], ep=ep or seen[2], vpp=vpp)
    expert_tp = args.get("expert_tensor_parallel_size")
    if args.get("num_experts") and expert_tp not in (None, options.tp):
        raise CkptflowError(
            f"{files[0]} has an expert tensor parallel size unlike its TP of {options.tp}, which "
            "is not supported. Save the checkpoint as torch_dist."
        )
    limits.enforce("The number of ranks", options.tp * options.pp * options.ep, 16 * limits.REPEATS)
    folder = files[0].parent.parent
    grid = itertools.product(range(options.tp), range(options.pp), range(options.ep))
    paths = {(name := rank_file(options, *rank)): folder / name for rank in grid}
    require_files(folder, paths.values())
    require_ranks(files, len(paths))
    return options, paths


def _model_tensors(
    state: dict[Any, Any], path: Place, options: Options, local_experts: int
) -> Iterator[tuple[str, Tensor]]:
    version = state.get("checkpoint_version", 3.0)
    if not isinstance(version, int | float) or version < 2:
        raise CkptflowError(f"{path} has a checkpoint_version below 2, whose QKV order is another.")
    for chunk in (chunk_name(options, number) for number in range(options.vpp)):
        if (saved := children(state.get(chunk))) is None:
            raise CkptflowError(f"{path} has no '{chunk}' entry, so it holds no Megatron model.")
        weights = {key: value for key, value in saved.items() if "_extra_state" not in str(key)}
        tensors = tables.usual_names(unwrapped(flatten(weights, path), path), local_experts)
        yield from ((shared(f"{chunk}/{key}"), tensor) for key, tensor in tensors.items())


def _layer_count(tensors: dict[str, Tensor], prefix: str) -> int:
    pattern = re.compile(re.escape(prefix) + r"decoder\.layers\.(\d{1,4})\.")
    return 1 + max((int(m[1]) for m in map(pattern.match, tensors) if m), default=-1)
