"""The names and digests that released banks contain. A failure here means a format change, which needs a migration."""

import hashlib
import json
from pathlib import Path

import numpy as np
import pytest

from easylens.bank.bank import Bank
from easylens.bank.groups import GROUPS
from easylens.bank.parts import Manifest, TableSpec, build_part_name, encode_arrays, hash_arrays
from easylens.bank.schema import Description, LesionSizes, Points, Recipe, Record, State, Version
from easylens.bank.server.remote import build_payloads, build_point_ids

RELEASED_DIRECTORY = Path(__file__).parent.parent / "banks"
PART_NAME = "00000003-0123456789abcdef.vectors.safetensors"
# In order, since a log entry's checksum is verified on its bytes.
STORED_KEYS = {
    Recipe: "method model family fingerprint preprocessing window grid width rewrite_layer score_layers indexing "
    "dtype grids field_mm",
    LesionSizes: "mm of_width",
    Description: "recipe findings cases images patients fitted_cases presets sizes lacks",
    Version: "number created action cases base staged manifest digest",
    State: "format salt current versions withdrawn_patients withdrawn_cases lineage promoted mirror turn",
    TableSpec: "rows width filter_by columns vectors",
    Manifest: "description groups tables names pieces",
}
STORED_GROUPS = {
    "frozen": "projection embedding centres volume_spec",
    "memory": "ledger images sums means supports lesions normals summaries surroundings grids sizes volumes "
    "lesions_3d look_alikes_3d volume_cases screen_rows voxel_rows candidate_rows token_rows "
    "sphere_prompts disc_prompts region_prompts",
    "derived": "morphology verifier detector proposer scorer sphere_segmenter disc_segmenter region_segmenter",
    "obsolete": "large_blobs mass_gate",
}


@pytest.mark.parametrize("record_type", STORED_KEYS)
def test_record_has_released_keys(record_type):
    expected_keys = STORED_KEYS[record_type].split()
    for mode in ("validation", "serialization"):
        assert list(record_type.model_json_schema(mode=mode)["properties"]) == expected_keys


def test_every_bank_record_has_pinned_keys():
    record_types = {cls for cls in Record.__subclasses__() if cls.__module__.startswith("easylens.bank.")}
    assert record_types == STORED_KEYS.keys()


@pytest.mark.parametrize("role", STORED_GROUPS)
def test_released_groups_keep_name_and_role(role):
    assert {GROUPS[name].role for name in STORED_GROUPS[role].split()} == {role}


@pytest.mark.parametrize("name", ["format-2", "format-2-studies"])
def test_released_records_round_trip_byte_for_byte(name):
    with Bank.open(RELEASED_DIRECTORY / name / "contrast") as bank:
        snapshot = bank.open_snapshot()
        stored_manifest = bank.store.get_blob(snapshot.version.manifest)
        _, stored_entry = bank.store.get_latest_entry()
    assert json.dumps(snapshot.manifest.model_dump()).encode() == stored_manifest
    assert json.dumps(snapshot.description.model_dump(exclude_unset=True)) == json.dumps(snapshot.manifest.description)
    entry_fields = snapshot.state.model_dump(mode="json") | {"seal": json.loads(stored_entry)["seal"]}
    assert json.dumps(entry_fields, separators=(",", ":")).encode() == stored_entry


def test_array_digests_and_encoding_match_release():
    arrays = {"case": np.array([1, 2], np.int64), "text": np.array(["a", "b"])}
    table = TableSpec.from_points(Points(np.eye(2, dtype=np.float32), {"case": arrays["case"]}, "case"))
    assert hash_arrays(arrays)[:16] == "28cc226b7084432a"
    assert hashlib.sha256(encode_arrays(arrays)).hexdigest()[:16] == "f2bc34fe6c42ab7a"
    assert table.vectors_digest[:16] == "1dff858dcf3ce6bc"


def test_server_point_ids_and_payloads_match_release():
    columns = {"patch": np.array([4, 5]), "size": np.array([0.5, np.nan], np.float32)}
    assert build_part_name(3, "0123456789abcdef0123", "vectors.safetensors") == PART_NAME
    assert build_point_ids(PART_NAME, [17]) == ["5f8e1cb9-d39f-f590-cd5b-e58600000011"]
    assert build_payloads(PART_NAME, "patch", columns, range(2)) == [
        {"part": PART_NAME, "columns": {"patch": 4, "size": 0.5}, "among": f"{PART_NAME}=4"},
        {"part": PART_NAME, "columns": {"patch": 5}, "among": f"{PART_NAME}=5"},
    ]
    assert build_payloads(PART_NAME, None, columns, range(1, 2)) == [{"part": PART_NAME, "columns": {"patch": 5}}]
