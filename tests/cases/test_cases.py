import shutil

import numpy as np
import openpyxl
import pytest

from easylens.errors import InputError
from easylens_indexer.cases import build_cases, read_cases
from imaging.scan_files import make_ct_values, make_lesion_mask, write_ct_series, write_image, write_nifti

PLAIN_CSV = "image,mask,patient,finding\nimages/a.png,masks/a.png,p1,lung nodule\nimages/b.png,,p2,\n"


def make_column_mask(start, stop):
    mask = np.zeros((8, 10), np.uint8)
    mask[:, start:stop] = 255
    return mask


@pytest.fixture
def read_csv(tmp_path):
    """A function that writes CSV text beside two images and several masks, and returns its cases."""
    for seed, name in enumerate("ab"):
        write_image(
            tmp_path / "images" / f"{name}.png", np.random.default_rng(seed).integers(0, 256, (8, 10), np.uint8)
        )
    spans = {"masks/a": (0, 4), "masks/b": (0, 0), "wide": (0, 6), "shifted": (2, 7), "apart": (8, 10)}
    for name, span in spans.items():
        write_image(tmp_path / f"{name}.png", make_column_mask(*span))

    def read_csv(text, **options):
        (tmp_path / "cases.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
        return read_cases(tmp_path / "cases.csv", **options)

    return read_csv


def test_read_cases_parses_plain_csv(read_csv):
    progress_calls = []
    positive, negative = read_csv(PLAIN_CSV, progress=lambda *counts: progress_calls.append(counts))
    assert (positive.patient, positive.findings, positive.lesion_image_count, positive.image_ids) == (
        "p1",
        ("lung nodule",),
        1,
        (positive.id,),
    )
    assert (negative.findings, negative.read_for, negative.lesion_image_count) == ((), ("lung nodule",), 0)
    (image,) = positive.slices()
    assert (image.id, image.image.mode, image.ignore, image.slice) == (positive.id, "RGB", None, None)
    assert np.array_equal(image.masks["lung nodule"], make_column_mask(0, 4) > 0)
    assert progress_calls == [(1, 2), (2, 2)]
    assert "p1" not in repr(positive).replace(str(positive.source), "")


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + PLAIN_CSV.replace("\n", "\r\n"),
        PLAIN_CSV.replace("\n", "\r"),
        "sep=;\n" + PLAIN_CSV.replace(",", ";"),
        PLAIN_CSV.replace(",", "\t"),
        PLAIN_CSV.replace(",", " , "),
        PLAIN_CSV.replace("image,mask", '"Image","MASK"').replace("lung nodule", "Lung  Nodule"),
        "Our cases, 2nd batch,,\n\n" + PLAIN_CSV.replace("\n", "\n,,,\n\n"),
        PLAIN_CSV.replace("/", "\\"),
        PLAIN_CSV.replace("\n", ",,\n"),
        PLAIN_CSV.replace("finding", "finding,label").replace("nodule", 'nodule,"two,\nlines"'),
        PLAIN_CSV + PLAIN_CSV,
        PLAIN_CSV.encode("utf-16"),
        PLAIN_CSV.replace(",,p2,", ",NA,p2,None"),
        PLAIN_CSV.replace("lung nodule", "lung_nodule"),
    ],
)
def test_read_cases_accepts_spreadsheet_csv_variants(read_csv, text):
    assert read_csv(text) == read_csv(PLAIN_CSV)


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        (bytes(range(32)) * 9, "CSV UTF-8"),
        ("", "header row"),
        ("image,masks\nimages/a.png,masks/a.png", "header row"),
        ("image,mask\n", "no cases"),
        ("image,mask,Mask\n", "more than once"),
        ('image,mask,report\nimages/a.png,,"open\nimages/b.png,,\n', "line 2: A quote"),
        ("image,mask,votes\nimages/a.png,wide.png,most", "votes must be an integer"),
        ("image,mask,patient\nimages/a.png,wide.png,p1\nimages/a.png,wide.png,p2", "different patients"),
        ("image,mask\nimages/a.png,masks/a.png\nimages/a.png,apart.png", "same reader.*line 3"),
        ("image,mask\nimages/a.png,masks/a.png\nimages/a.png,", "no majority agrees"),
    ],
)
def test_read_cases_error_names_cause(read_csv, text, expected_message):
    with pytest.raises(InputError, match=expected_message):
        read_csv(text)


def test_read_cases_treats_placeholder_as_missing_patient(read_csv):
    assert [case.patient for case in read_csv(PLAIN_CSV.replace("p1", "NA").replace("p2", "#N/A"))] == [None, None]


def test_read_cases_lists_every_error_with_its_line(read_csv):
    rows = {
        "images/a.png,,polyp": "has no mask",
        "missing.png,,": "missing.png doesn't exist",
        "images/b.png,masks/b.png,polyp": "is all zero",
        "images/a.png,wide.png,<eos>": "finding name",
        "images/a.png,cases.csv,": "isn't PNG",
        "images/a.png,wide.png,polyp,flat": "4 cells",
        "images/a.png": "1 cells",
        ",wide.png,": "image is blank",
    }
    with pytest.raises(InputError, match="8 problems") as error:
        read_csv("\n".join(["Title", "image,mask,finding", *rows]))
    for number, (line, expected_message) in enumerate(
        zip(str(error.value).splitlines()[1:], rows.values(), strict=True), 3
    ):
        assert f"cases.csv, line {number}:" in line
        assert expected_message in line


def test_read_cases_reads_directory_like_table(read_csv, tmp_path):
    (tmp_path / "images" / ".DS_Store").touch()
    assert read_cases(tmp_path, finding="Polyp") == read_csv(
        "image,mask\nimages/a.png,masks/a.png\nimages/b.png,masks/b.png", finding="polyp"
    )
    assert [(case.findings, case.read_for) for case in read_cases(tmp_path)] == [(("",), ("",)), ((), ("",))]
    (tmp_path / "masks" / "b.png").rename(tmp_path / "masks" / "c.png")
    with pytest.raises(InputError, match=r"b\.png has no mask(.|\n)*c\.png has no image"):
        read_cases(tmp_path)


def test_correction_changes_labels_hash_but_not_case_id(read_csv):
    rows = ["wide.png,polyp,", "shifted.png,polyp,", "wide.png,ulcer,", "wide.png,polyp,apart.png", ",,"]
    cases = [read_csv(f"image,mask,finding,ignore\nimages/a.png,{row}")[0] for row in rows]
    assert len({case.id for case in cases}) == 1
    assert len({case.labels_hash for case in cases}) == len(rows)
    assert all(0 <= number < 2**63 for case in cases for number in (case.id, case.labels_hash))


def test_read_cases_merges_identical_pixels(read_csv, tmp_path):
    shutil.copy(tmp_path / "images" / "a.png", tmp_path / "copy.png")
    first, second = read_csv(
        "image,mask,finding,report,read_for\nimages/a.png,wide.png,ulcer,An ulcer.,\n"
        "images/b.png,,,,Polyp\ncopy.png,apart.png,polyp,A polyp.,"
    )
    assert first.findings == first.read_for == ("polyp", "ulcer")
    assert (first.report, second.read_for) == ("An ulcer.\nA polyp.", ("polyp",))
    assert set(next(first.slices()).masks) == {"polyp", "ulcer"}


@pytest.mark.parametrize(
    ("rows", "lesion_columns", "ignored_columns"),
    [
        (["masks/a.png,,,", "wide.png,,,"], [0, 1, 2, 3], [4, 5]),
        (["masks/a.png,,,", "wide.png,,,", "shifted.png,,,"], [0, 1, 2, 3, 4, 5], [6]),
        (["masks/a.png,,3.0,", "wide.png,,3.000e+00,", "shifted.png,,,"], [2, 3], [0, 1, 4, 5, 6]),
        (["masks/a.png,ann,,", "apart.png,ann,,"], [0, 1, 2, 3, 8, 9], []),
        (["apart.png,ann,,", ",bob,,"], [], [8, 9]),
        (["wide.png,,,", ",,,shifted.png"], [0, 1], [2, 3, 4, 5, 6]),
    ],
    ids=["both of two", "two of three", "explicit votes", "one reader's lesions", "outvoted", "ignore wins"],
)
def test_merge_annotations_applies_reader_votes(read_csv, rows, lesion_columns, ignored_columns):
    (case,) = read_csv("\n".join(["image,mask,reader,votes,ignore", *(f"images/a.png,{row}" for row in rows)]))
    (image,) = case.slices()
    assert np.flatnonzero(image.masks.get("", [[]])[0]).tolist() == lesion_columns
    assert ([] if image.ignore is None else np.flatnonzero(image.ignore[0]).tolist()) == ignored_columns


@pytest.mark.parametrize("name", ["images/a.png", "masks/a.png"])
def test_case_slices_detects_modified_files(read_csv, tmp_path, name):
    case = read_csv(PLAIN_CSV)[0]
    write_image(tmp_path / name, make_column_mask(1, 2))
    with pytest.raises(InputError, match="changed"):
        list(case.slices())


def test_select_slices_samples_each_lesion_and_lesion_free_slices(read_csv, tmp_path):
    mask = np.zeros((120, 12, 16), np.uint8)
    mask[10:50, 1:4, 1:4] = mask[13, 1:6, 1:6] = mask[27, 9, 9] = mask[80, 5, 5] = 1
    write_nifti(tmp_path / "scan.nii.gz", make_ct_values(mask.shape))
    write_nifti(tmp_path / "mask.nii.gz", mask, axes="RAI")
    (case,) = read_csv("image,mask,finding\nscan.nii.gz,mask.nii.gz,cyst", window="lung")
    images = list(case.slices())
    assert tuple(image.id for image in images) == case.image_ids
    positive, negative = (
        [image.slice for image in images if bool(image.masks) == has_lesion] for has_lesion in (True, False)
    )
    assert {13, 27, 80} <= set(positive)
    assert (len(positive), case.lesion_image_count, len(negative), images[0].pixel_mm) == (5, 5, 16, 0.625)
    assert np.abs(np.subtract.outer(negative, np.flatnonzero(mask.any(axis=(1, 2))))).min() >= 5


def test_read_cases_selects_series_channel_and_label(read_csv, tmp_path):
    write_ct_series(tmp_path / "study/a", make_ct_values(seed=1), SeriesNumber=2, SeriesInstanceUID="1.9")
    write_ct_series(tmp_path / "study/b", make_ct_values(), SeriesNumber=3)
    write_nifti(tmp_path / "scan.nii", make_ct_values())
    write_nifti(tmp_path / "plain.nii", make_lesion_mask())
    write_nifti(
        tmp_path / "rich.nii", np.stack([make_lesion_mask() * 0, make_lesion_mask() + 1]), np.diag([-1, -1, 9, 1])
    )
    header = "image,mask,series,Mask Channel,mask_label,mask_align"
    (selected,) = read_csv(f"{header}\nstudy,rich.nii,3,1,2|7,voxels", window="lung")
    (plain,) = read_csv("image,mask\nscan.nii,plain.nii", window="lung")
    assert (selected.id, selected.labels_hash, selected.patient, plain.patient) == (
        plain.id,
        plain.labels_hash,
        "secret-id",
        None,
    )


@pytest.mark.parametrize(
    ("name", "encoding"),
    [
        ("lésion hépatique", "cp1252"),
        ("nódulo pequeño", "cp1252"),
        ("guzek płuca", "cp1250"),
        ("узел правого лёгкого", "cp1251"),
        ("肺", "utf-8"),
    ],
)
def test_read_table_detects_text_encoding(read_csv, name, encoding):
    assert read_csv(PLAIN_CSV.replace("lung nodule", name).encode(encoding))[0].findings == (name,)


def write_workbook(path, merged=(), **sheets):
    workbook = openpyxl.Workbook()
    for name, rows in sheets.items():
        sheet = workbook.create_sheet(name)
        for row in rows:
            sheet.append(row)
        for cells in merged:
            sheet.merge_cells(cells)
    workbook.save(path)
    return path


def test_read_cases_reads_workbook_like_csv(read_csv, tmp_path):
    rows = [["Batch 2"], ["image", "mask", "patient"], ["images/a.png", "masks/a.png", 7], ["images/b.png", "", "007"]]
    expected = read_csv("image,mask,patient\nimages/a.png,masks/a.png,7\nimages/b.png,,007")
    path = tmp_path / "cases.xlsx"
    assert read_cases(write_workbook(path, Notes=[["none"]], Cases=rows)) == expected
    assert [case.patient for case in read_cases(write_workbook(path, ["A1:C1", "C3:C4"], Cases=rows))] == ["7", "7"]
    with pytest.raises(InputError, match="sheets Train, Test"):
        read_cases(write_workbook(path, Train=rows, Test=rows))
    with pytest.raises(InputError, match=r"line 2: .*#REF!"):
        read_cases(write_workbook(path, Cases=[["image", "mask"], ["images/a.png", "#REF!"]]))


@pytest.mark.parametrize("name", ["a_mask.png", "a-Segmentation.png", "mask_a.png"])
def test_read_cases_pairs_mask_with_affix(read_csv, tmp_path, name):
    expected = read_cases(tmp_path)
    (tmp_path / "masks/a.png").rename(tmp_path / "masks" / name)
    assert read_cases(tmp_path) == expected


def test_read_cases_skips_constant_images(read_csv, tmp_path, caplog):
    for name in ("black", "dark"):
        write_image(tmp_path / f"{name}.png", make_column_mask(0, 0))
    assert read_csv(PLAIN_CSV + "black.png,,p1,\ndark.png,,p2,\ndark.png,masks/b.png,p3,") == read_csv(PLAIN_CSV)
    assert "2 of the images are blank" in caplog.text
    values = make_ct_values()
    values[:2] = -1000
    write_nifti(tmp_path / "scan.nii", values)
    assert [image.slice for image in read_csv("image,mask\nscan.nii,", window="lung")[0].slices()] == [2, 3, 4, 5]


def test_read_cases_preserves_patient_id(read_csv):
    assert (
        read_csv(PLAIN_CSV.replace("p1", "Doe  John") + "images/a.png,masks/a.png,doe john,lung nodule")[0].patient
        == "Doe  John"
    )


def test_read_cases_rejects_shared_dicom_id_with_different_birth_years(read_csv, tmp_path):
    for seed, birth_date in enumerate(["19500101", "19700101"]):
        write_ct_series(
            tmp_path / f"ct{seed}", make_ct_values(seed=seed), PatientID="TRIAL", PatientBirthDate=birth_date
        )
    with pytest.raises(InputError, match=r"ct0 and .*ct1 .*birth.*patient column"):
        read_csv("image,mask\nct0,\nct1,", window="lung")
    assert len(read_csv("image,mask,patient\nct0,,a\nct1,,b", window="lung")) == 2


def test_build_cases_matches_read_cases(read_csv, tmp_path):
    records = [
        {"image": "images/a.png", "patient": 7, "finding": "Lung Nodule", "x": 4.5, "y": 3, "diameter": 4},
        {"image": tmp_path / "images/b.png", "patient": "NA", "series": None},
    ]
    expected = read_csv("image,patient,finding,x,y,diameter\nimages/a.png,7,lung nodule,4.5,3,4\nimages/b.png,,,,,")
    assert build_cases(records, base_directory=tmp_path) == expected
    assert [case.findings for case in expected] == [("lung nodule",), ()]


def test_build_cases_lists_every_error_with_its_row(tmp_path):
    records = [{"image": "missing.png"}, {"image": "a.png", "votes": 0}]
    with pytest.raises(InputError, match=r"Batch has 2 problems:\n  Row 1: .*missing.png.*\n  Row 2: votes .*'0'"):
        build_cases(records, source_name="Batch", base_directory=tmp_path)
    with pytest.raises(InputError, match="has no cases"):
        build_cases([])


@pytest.mark.parametrize("row", ["missing/{}.png,,", "images/a.png,,{}x", "images/a.png,missing/{}.png,"])
def test_read_cases_stops_after_max_error_count(read_csv, row):
    with pytest.raises(InputError, match="more than 50 problems") as error:
        read_csv("\n".join(["image,mask,votes", *map(row.format, range(300))]))
    assert len(str(error.value).splitlines()) == 51
