"""A numpy array type that pydantic serializes as compressed text."""

import base64
import io
import zlib
from typing import Annotated

import numpy as np
from pydantic import PlainSerializer, PlainValidator


def _encode_array(array: np.ndarray) -> str:
    buffer = io.BytesIO()
    np.save(buffer, array, allow_pickle=False)
    return base64.b64encode(zlib.compress(buffer.getvalue(), level=1)).decode()


def _decode_array(text: str) -> np.ndarray:
    return np.asarray(np.load(io.BytesIO(zlib.decompress(base64.b64decode(text)))))


PackedArray = Annotated[np.ndarray, PlainValidator(_decode_array), PlainSerializer(_encode_array)]
