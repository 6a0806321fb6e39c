"""The engine works in a storage that has no file system behind it."""

import itertools
from contextlib import nullcontext

import pytest

import ckptflow
from ckptflow.storage import STORAGES, Stamp
from tests import support


class MemoryFile:
    def __init__(self, storage, path):
        self.storage, self.path = storage, path

    def read_into(self, memory, offset):
        data = self.storage.files[self.path][offset : offset + len(memory)]
        memory[: len(data)] = data
        return len(data)

    def write_at(self, data, offset):
        self.storage.files[self.path][offset : offset + len(data)] = bytes(data)
        self.storage.changed[self.path] = next(self.storage.clock)

    def sync(self):
        pass

    close = sync


class Memory:
    def __init__(self):
        self.files, self.changed, self.clock = {}, {}, itertools.count()

    def walk(self, folder):
        return [path[len(folder) + 1 :] for path in self.files if path.startswith(folder + "/")]

    def kind(self, path):
        if path in self.files:
            return "file"
        return "folder" if self.walk(path) else "missing"

    def names(self, folder):
        return list({path.partition("/")[0] for path in self.walk(folder)})

    def stamp(self, path):
        return Stamp(len(self.files[path]), self.changed[path], self.changed[path])

    def forget(self):
        pass

    def resolve(self, path):
        return path

    def open(self, path, writing=False):
        return MemoryFile(self, path)

    def put(self, path, pieces):
        self.files[path], self.changed[path] = bytearray(b"".join(pieces)), next(self.clock)

    def destination(self, path):
        return MemoryDestination(self, path)


class MemoryDestination:
    locked = nullcontext

    def __init__(self, storage, path):
        self.storage, self.path = storage, path

    def require_usable(self):
        pass

    def stage(self, name, sizes, blank):
        for file in blank:
            self.storage.put(f"mem://bucket/{name}/{file}", [bytes(sizes[file])])
        return f"mem://bucket/{name}"

    def publish(self, staging, old, markers):
        for name in self.storage.walk(staging):
            for held in (self.storage.files, self.storage.changed):
                held[f"{self.path}/{name}"] = held.pop(f"{staging}/{name}")


@pytest.mark.parametrize("target", support.TARGETS)
def test_every_layout_is_written_and_read_in_memory(tmp_path, monkeypatch, target):
    model_settings, layout, settings = support.TARGETS[target]
    monkeypatch.setitem(STORAGES, "mem", memory := Memory())
    monkeypatch.chdir(tmp_path)
    source = support.write_sample(tmp_path / "source", model_settings, layout)
    for file in filter(lambda path: path.is_file(), source.rglob("*")):
        memory.put(f"mem://bucket/in/{file.relative_to(source)}", [file.read_bytes()])

    ckptflow.convert("mem://bucket/in", "mem://bucket/out", target, **settings)
    assert ckptflow.convert("mem://bucket/in", "mem://bucket/out", target, **settings).up_to_date
    assert list(tmp_path.iterdir()) == [source]
    on_disk = ckptflow.convert(source, tmp_path / "out", target, **settings).path
    assert memory.files["mem://bucket/out/SHA256SUMS"] == (on_disk / "SHA256SUMS").read_bytes()
    assert support.fingerprint("mem://bucket/out") == support.fingerprint(on_disk)


@pytest.mark.parametrize("name", ["hf", "s3"])
def test_a_folder_may_have_the_name_of_a_scheme(llama, tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    assert ckptflow.convert(llama, name).path == tmp_path / name
    assert ckptflow.diff(name, llama).same
