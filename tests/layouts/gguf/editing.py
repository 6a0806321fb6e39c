"""Changed copies of a GGUF file, read and written by llama.cpp's own Python package."""

from typing import NamedTuple

import gguf
import numpy as np

ABSENT = None  # as the new value of a key or a tensor, it removes that one
OTHER_PREFIXES = ("general.", "tokenizer.", "split.", "adapter.", "ckptflow.")
_TYPES = {
    bool: gguf.GGUFValueType.BOOL,
    int: gguf.GGUFValueType.UINT32,
    float: gguf.GGUFValueType.FLOAT32,
    np.float64: gguf.GGUFValueType.FLOAT64,
    str: gguf.GGUFValueType.STRING,
    list: gguf.GGUFValueType.ARRAY,
}


class Contents(NamedTuple):
    architecture: str
    keys: dict  # those under the architecture's prefix, without it
    tensors: dict
    other_keys: dict  # with their whole names

    def changed(self, changes):
        """Return a copy with these keys and tensors in place of its own."""
        keys, tensors, other_keys = dict(self.keys), dict(self.tensors), dict(self.other_keys)
        for name, value in changes.items():
            held = tensors if name in tensors or isinstance(value, np.ndarray) else keys
            held = other_keys if name.startswith(OTHER_PREFIXES) else held
            held[name] = value
            if value is ABSENT:
                del held[name]
        return self._replace(keys=keys, tensors=tensors, other_keys=other_keys)

    def write(self, path):
        path.parent.mkdir(parents=True, exist_ok=True)
        writer = gguf.GGUFWriter(path, self.architecture)
        writer.add_tokenizer_model("none")
        prefixed = {f"{self.architecture}.{key}": value for key, value in self.keys.items()}
        for key, value in (prefixed | self.other_keys).items():
            writer.add_key_value(key, value, _TYPES[type(value)])
        for name, tensor in self.tensors.items():
            writer.add_tensor(name, tensor)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return path


def read_contents(path):
    """Return a float32 file's model, without its tokenizer and ckptflow's own keys."""
    reader = gguf.GGUFReader(path)
    architecture = reader.fields["general.architecture"].contents()
    keys = {
        key.removeprefix(f"{architecture}."): field.contents()
        for key, field in reader.fields.items()
        if key.startswith(f"{architecture}.")
    }
    tensors = {each.name: np.array(each.data) for each in reader.tensors}
    return Contents(architecture, keys, tensors, {})
