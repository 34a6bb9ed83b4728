import shutil

import pytest

from easylens.backbones.encoder import Encoder
from easylens.bank.bank import Bank
from easylens.loading import ModelSource


@pytest.fixture
def source(tiny_model):
    return ModelSource(str(tiny_model()), "cpu", "float32")


@pytest.fixture
def bank(request, tiny_bank, tmp_path):
    """A copy of the tiny bank, whose cases are `write_cases(directory, 40)`."""
    shutil.copytree(tiny_bank(method=getattr(request, "param", "contrast")), tmp_path / "bank")
    with Bank.open(tmp_path / "bank") as bank_copy:
        yield bank_copy


@pytest.fixture
def encode_calls(monkeypatch):
    """A list that grows by one for each image that the vision encoder processes."""
    calls, encode = [], Encoder.encode

    def record_encode(self, inputs, layers):
        result = encode(self, inputs, layers)
        calls.append(layers)
        return result

    monkeypatch.setattr(Encoder, "encode", record_encode)
    return calls
