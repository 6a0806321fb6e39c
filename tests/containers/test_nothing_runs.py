"""A pickle that would create a file if it were run does not, in any container."""

import io
import os
import pickle
import sys
import zipfile
from pathlib import Path

import pytest
import torch

import ckptflow
from ckptflow.containers import distributed
from tests import support
from tests.support import TARGETS, fingerprint


class Payload:
    def __init__(self, marker):
        self.marker = str(marker)

    def __reduce__(self):
        return os.mkdir, (self.marker,)


@pytest.fixture
def payload(tmp_path):
    marker = tmp_path / "it-ran"
    pickle.loads(pickle.dumps(Payload(marker)))
    marker.rmdir()  # so Python's own unpickler does run it
    yield Payload(marker)
    assert not marker.exists()


def assert_converts_without_it(folder, target, expected, tmp_path):
    out = ckptflow.convert(folder, tmp_path / "out", target).path
    assert fingerprint(out) == expected
    assert not any(b"it-ran" in p.read_bytes() for p in out.rglob("*.p*") if p.is_file())


@pytest.mark.parametrize("zipped", [True, False], ids=["zip", "legacy"])
@pytest.mark.parametrize(
    "target", [t for t in TARGETS if t not in ("hf", "mistral", "mindspore", "gguf")]
)
def test_in_torch_files(tmp_path, payload, target, zipped):
    model_settings, _, settings = TARGETS[target]
    folder = support.write_sample(tmp_path / "in", model_settings, target, **settings)
    expected = fingerprint(folder)
    files = [Path(name) for name in support.read(folder)[0].description.files]
    path = next(file for file in files if file.suffix in (".bin", ".pt", ".pth"))
    state = support.load(path) | {"hook": payload}
    if "args" in state:
        state["args"].hook = payload
    torch.save(state, path, _use_new_zipfile_serialization=zipped)
    assert_converts_without_it(folder, target, expected, tmp_path)


def test_in_the_index_and_the_chunks_of_a_distributed_checkpoint(tmp_path, payload):
    folder = support.write_sample(tmp_path / "in", support.DECODER, "megatron_dist")
    expected, index = fingerprint(folder), folder / "release" / distributed.INDEX
    metadata = pickle.loads(index.read_bytes())
    metadata.planner_data = payload
    # Megatron may keep its args in a chunk, in place of common.pt.
    common = index.with_name("common.pt")
    chunk = io.BytesIO()
    torch.save([support.load(common) | {"hook": payload}], chunk)
    common.unlink()
    index.with_name("__1_0.distcp").write_bytes(chunk.getvalue())
    name, place = next(iter(metadata.storage_data.items()))
    entry = type(name)("common_state/shard_0_1")
    metadata.storage_data[entry] = type(place)("__1_0.distcp", 0, len(chunk.getvalue()))
    index.write_bytes(pickle.dumps(metadata))
    (folder / "ckptflow.json").unlink()  # so the settings must come from that chunk
    assert_converts_without_it(folder, "hf", expected, tmp_path)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_in_a_torchscript_archive(tmp_path, payload):
    layer = torch.nn.Linear(2, 3)
    torch.jit.save(torch.jit.script(layer), tmp_path / "clean.zip")
    hook = pickle.dumps(payload, 2)
    with (
        zipfile.ZipFile(tmp_path / "clean.zip") as clean,
        zipfile.ZipFile(tmp_path / "script.pt", "w") as archive,
    ):
        for name in clean.namelist():
            data = clean.read(name)
            archive.writestr(name, hook[:-1] + b"0" + data if name.endswith(".pkl") else data)
    assert torch.equal(
        ckptflow.open_checkpoint(tmp_path / "script.pt").tensor("weight"), layer.weight
    )


@pytest.mark.parametrize("protocol", range(6))
def test_in_a_plain_pickle(tmp_path, payload, protocol):
    (tmp_path / "model.pt").write_bytes(pickle.dumps(payload, protocol))
    assert "model.pt" in support.refusal(tmp_path / "model.pt", tmp_path)


def test_no_module_that_a_checkpoint_names_is_imported(llama, tmp_path, monkeypatch):
    (llama / "modeling_own.py").write_text("raise SystemExit('it ran')\nclass Own: ...")
    monkeypatch.syspath_prepend(llama)
    support.edit_json(llama / "config.json", auto_map={"AutoModelForCausalLM": "modeling_own.Own"})
    out = ckptflow.convert(llama, tmp_path / "out").path
    assert (out / "modeling_own.py").is_file()
    (llama / "own.pt").write_bytes(b"\x80\x02cmodeling_own\nOwn\n)R.")
    assert "plain pickle" in support.refusal(llama / "own.pt", tmp_path)
    assert "modeling_own" not in sys.modules
