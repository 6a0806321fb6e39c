"""Between a store and a layout: decodes quantised weights, and merges an adapter into its base."""

from typing import Any

from msgspec.structs import replace

from ckptflow.adapters import keys as adapter_keys
from ckptflow.adapters import settings as adapter_settings
from ckptflow.adapters.keys import Tensors
from ckptflow.adapters.merge import adapt
from ckptflow.base.errors import CkptflowError
from ckptflow.containers.state_dict import strip_wrappers
from ckptflow.layouts import LAYOUTS, hf
from ckptflow.layouts.base import ParsedFiles
from ckptflow.layouts.checkpoint import BaseQuantization, Computations
from ckptflow.layouts.hf.adapter import LoraAdapter
from ckptflow.quantization import dequantize, like_base
from ckptflow.source.locate import SourceFiles, locate_base, locate_weights
from ckptflow.source.settings import Source
from ckptflow.storage import Place, Stamp
from ckptflow.storage.files import stamps
from ckptflow.tensors.operations import cast

Config = dict[str, Any]


def needs_base_weights(located: SourceFiles) -> bool:
    """Return whether the files are an adapter that does not include its base's weights."""
    layout, root = located.reader, Place(located.root)
    if isinstance(layout, LoraAdapter):
        return True
    if not isinstance(layout, hf.HuggingFace):
        return False
    saved = layout.saved_tensors(list(map(Place, located.weights)), root, [])
    return adapter_keys.is_adapter(saved) and not _parse_adapter(saved, located).includes_base


def _parse_adapter(saved: Tensors, located: SourceFiles) -> adapter_keys.Adapter:
    return adapter_keys.parse_adapter(
        strip_wrappers(saved, Place(located.root), is_supported=False), located.path
    )


class WeightRewriter:
    """Merges or dequantises Hugging Face's tensors, and records what it did and what it read."""

    def __init__(self, located: SourceFiles, source: Source) -> None:
        self._located, self._source = located, source
        self.done = Computations(state_dict=source.state_dict or "")
        self.files: dict[str, Stamp] = {}  # besides the source's own weights
        self.notes: list[str] = []

    def __call__(self, saved: Tensors, config: Config) -> tuple[Tensors, Config]:
        """Return the tensors and config, dequantised or, if they are an adapter, merged."""
        located = self._located
        root, is_adapter_folder = Place(located.root), located.layout == LoraAdapter.name
        if not is_adapter_folder and not adapter_keys.is_adapter(saved):
            return self._dequantize(saved, config, root)
        adapter_config_path = adapter_settings.find_adapter_config(
            root, Place(next(iter(located.weights)))
        )
        settings = adapter_settings.read_settings(adapter_config_path)
        self.files |= stamps([adapter_config_path])
        adapter = _parse_adapter(saved, located)
        if adapter.includes_base and not is_adapter_folder:
            base, base_name = adapter.whole, "the weights beside it"
        else:
            base, base_config, base_name = self._read_base()
            config = dequantize.without_quantisation(config) or base_config
        scales = adapter_settings.Scales(settings, adapter_config_path)
        adapted = adapt(base, config, adapter, settings, scales, self._source.target_dtype)
        self.done = replace(self.done, merged=adapted.changed, base=base_name)
        self.notes += adapted.notes
        return adapted.tensors, adapted.config

    def _read_base(self) -> tuple[Tensors, Config, str]:
        """Return the base's tensors, its config, and its name for the manifest."""
        base = locate_base(self._source, self._located.path)
        layout, root, files = LAYOUTS[base.layout], Place(base.root), list(map(Place, base.weights))
        if not isinstance(layout, hf.HuggingFace) or not layout.architectures:
            raise CkptflowError(
                f"An adapter's base must be a Hugging Face folder, and {base.path} is not. "
                "Convert that to target=hf, and set source.base to the result."
            )
        self.files |= base.weights
        saved = strip_wrappers(
            layout.saved_tensors(files, root, self.notes), root, is_supported=False
        )
        if adapter_keys.is_adapter(saved):
            raise CkptflowError(f"{base.path} holds an adapter itself. Convert it first.")
        tensors, config = self._dequantize(saved, hf.read_config(root), root)
        return tensors, config, self._source.base_hub or base.path

    def _dequantize(self, saved: Tensors, config: Config, root: Place) -> tuple[Tensors, Config]:
        """Return the tensors and config, decoded if the config says that they are quantised."""
        where = root / hf.CONFIG
        if not (settings := dequantize.settings_in(config, str(where))):
            return saved, config
        method = dequantize.method_of(settings, str(where))
        dtype = self._choose_decoded_dtype(method, where)
        tensors, count = dequantize.decode(saved, config, dtype, str(root))
        self.done = replace(self.done, decoded=count, quantisation=method, decoded_to=dtype)
        self.files |= stamps([where] if where.is_file() else [])
        return tensors, dequantize.without_quantisation(config)

    def round_decoded(self, parsed: ParsedFiles) -> None:
        """Round, in place, the weights that a layout's own reader decoded: GGUF's Q8_0."""
        if not parsed.decoded_keys:
            return
        dtype = self._choose_decoded_dtype("q8_0", Place(next(iter(self._located.weights))))
        tensors = parsed.stored[""]
        tensors |= {
            key: cast(tensors[key], dtype, key) for key in parsed.decoded_keys if key in tensors
        }
        count = len(parsed.decoded_keys)
        self.done = replace(self.done, decoded=count, quantisation="q8_0", decoded_to=dtype)

    def _choose_decoded_dtype(self, method: str, where: Place) -> str:
        """Return the dtype to decode to, or raise an error if the user did not ask to decode."""
        if not self._source.dequantize:
            raise CkptflowError(
                f"{where} describes quantised weights ({method}). Set source.dequantize=true to "
                "decode them."
            )
        # Quantised weights have no float dtype to keep.
        return self._source.target_dtype.replace("keep", "bfloat16")


def read_base_quantization(source: Source) -> BaseQuantization:
    """Return how source.base is quantised. From the Hub, only its headers are fetched."""
    if not source.base:
        raise CkptflowError("target.quantize=base needs source.base: the quantised release.")
    has_weights_here = not source.base_hub or any(Place(source.base).glob("*.safetensors"))
    base = locate_weights(Source(path=source.base if has_weights_here else str(source.base_hub)))
    if base.layout != hf.HuggingFace.name:
        raise CkptflowError(
            f"target.quantize=base needs a Hugging Face folder, and {base.path} is {base.layout}."
        )
    root = Place(base.root)
    saved = base.reader.saved_tensors(list(map(Place, base.weights)), root, [])
    return like_base.read_base_quantization(saved, hf.read_config(root), base.path)
