import pytest

from easylens.archives import ArchiveRun, attempt, compute_source_signature, read_study_list
from easylens.errors import BankError, InputError

URL = "https://pacs.invalid/web/studies/1/series/2"


@pytest.fixture
def study_paths(tmp_path):
    paths = [tmp_path / name for name in ("a.nii", "b, é.nii", "#c.nii")]
    for path in paths:
        path.write_text("pixels")
    return list(map(str, paths))


@pytest.mark.parametrize("line_ending", ["\n", "\r\n", "\r"])
def test_read_study_list_accepts_bom_header_comments_and_quotes(tmp_path, study_paths, line_ending):
    lines = ["\ufeffImage", "# March", " a.nii\t", "", '"b, é.nii"', '"#c.nii"', URL, study_paths[0]]
    (tmp_path / "list.txt").write_text(line_ending.join(lines), newline="")
    assert read_study_list(tmp_path / "list.txt") == [*study_paths, URL]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"a.nii\n\nlost.nii\n", r"Line 3: .*lost\.nii doesn't exist"),
        (b"https://me:hush@pacs.invalid/studies/1/series/2", "Line 1: A DICOMweb URL must not contain a user"),
        (b"lost\n" * 25, "And 5 more"),
        (b"\n# nothing\n", "lists no studies"),
        ("a.nii".encode("utf-16"), "isn't UTF-8"),
        ("a.nii".encode("utf-16-le"), "isn't UTF-8"),
    ],
)
def test_read_study_list_reports_cause_of_invalid_list(tmp_path, study_paths, content, cause):
    (tmp_path / "list.txt").write_bytes(content)
    with pytest.raises(InputError, match=cause):
        read_study_list(tmp_path / "list.txt")


def test_archive_run_reuses_results_only_for_same_files_version_and_conditions(tmp_path, study_paths):
    store = {}

    def list_resumed_flags(version=1, conditions="strict"):
        return [
            outcome.resumed
            for outcome in ArchiveRun(study_paths, store, version, conditions).process_sources(
                lambda index, source: index
            )
        ]

    assert list_resumed_flags() == [False] * 3
    (tmp_path / "a.nii").write_text("other pixels")
    assert list_resumed_flags() == [False, True, True]
    assert list_resumed_flags(conditions="lenient") == [False] * 3
    assert [ArchiveRun(study_paths, store, version, "strict").superseded_version for version in (1, 2)] == [None, 1]
    assert list_resumed_flags(version=2) == [False] * 3
    assert list_resumed_flags() == [True] * 3


def test_attempt_catches_out_of_memory_but_not_bank_error():
    import numpy as np
    import torch

    def raise_bank_error():
        raise BankError

    for allocate in (np.empty, torch.empty):
        assert "big.nii doesn't fit" in str(attempt("big.nii", lambda allocate=allocate: allocate(2**55)).error)
    with pytest.raises(BankError):
        attempt("a.nii", raise_bank_error)


@pytest.mark.parametrize(
    ("source", "data_file"),
    [("DICOMDIR", "IM1"), ("ct.mhd", "ct.zraw"), ("ct.1.nhdr", "ct.1.raw.gz"), ("ct.img.gz", "ct.hdr")],
)
def test_compute_source_signature_covers_detached_data(tmp_path, source, data_file):
    (tmp_path / source).touch()
    (tmp_path / data_file).touch()
    signature = compute_source_signature(tmp_path / source)
    assert compute_source_signature(tmp_path / source) == signature
    (tmp_path / data_file).write_text("pixels")
    assert compute_source_signature(tmp_path / source) != signature
