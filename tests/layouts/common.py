import json

import torch

TOLERANCE = 2e-4  # float32 rounding is about 1e-5 here, and the subtlest mistake tested 1e-2


def read_json(path):
    return json.loads(path.read_text())


def write_json(path, value):
    path.write_text(json.dumps(value))


def load(path):
    return torch.load(path, weights_only=True, mmap=True)


def gap(found, expected):
    assert found.shape == expected.shape
    return (found - expected).abs().max().item()


def names(folder, pattern="*"):
    return sorted(path.name for path in folder.glob(pattern))
