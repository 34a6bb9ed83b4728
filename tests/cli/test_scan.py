import re
from pathlib import Path
from types import SimpleNamespace

import nibabel
import numpy as np
import pytest
from pydicom import dcmread

from easylens import scan_study, scanner
from easylens.imaging import read_study
from easylens.imaging.masks import read_mask
from orthanc_server import PASSWORD, open_authenticated_relay, run_orthanc
from spots import spot_image, write_cases

STRICT_THRESHOLD = "false_alarm_rate=0.001"


def box_contains(box, x, y):
    return box[0] - 3 <= x <= box[2] + 3 and box[1] - 3 <= y <= box[3] + 3


def test_scan_json_has_one_line_per_image_in_order(run_cli, bank, images):
    spot, clear = run_cli("scan", "./spot.png", "clear.png", "--bank", bank, "--json", "--set", STRICT_THRESHOLD).lines
    assert (spot["image"], spot["slice"], spot["bank_version"], spot["study_size"]) == ("./spot.png", None, 1, 1)
    assert (spot["status"], spot["flagged"], spot["findings"][0]["name"]) == ("flagged", True, "bright spot")
    assert box_contains(spot["peak"], 27, 69)
    assert box_contains(spot["findings"][0]["box"], 27, 69)
    assert (clear["status"], clear["flagged"], clear["findings"]) == ("not_flagged", False, [])
    assert all(0 < candidate["chance"] <= 1 for candidate in clear["candidates"])


def test_scan_boxes_are_in_source_pixels_after_center_crop(run_cli, tiny_bank):
    spot_image(5, (192, 96), [(0.36, 0.72)])[0].save("wide.png")
    assert box_contains(
        run_cli("scan", "wide.png", "--bank", tiny_bank("llava", "paper"), "--json").json["peak"], 69, 69
    )


def test_scan_merges_findings_identically_for_dicom_and_nifti(run_cli, bank, series_window_option):
    lines = run_cli(
        "scan", "ct", "ct.nii.gz", series_window_option, "--bank", bank, "--json", "--lookup", "cached"
    ).lines
    assert [(line["slice"], line["study_size"]) for line in lines] == [
        (slice_index, 12) for slice_index in range(12)
    ] * 2
    assert [line | {"image": "ct"} for line in lines[12:]] == lines[:12]
    long_finding, short_finding = (
        finding for line in lines[:12] for finding in line["study_findings"] if finding["rank"] <= 2
    )
    assert (long_finding["slices"], short_finding["slices"]) == ([2, 3, 4], [10])
    assert short_finding["position_mm"] == pytest.approx((14.3, -19.7, 120), abs=2)


def test_scan_report_and_heat_map_omit_patient_identifiers(run_cli, bank, series_window_option):
    result = run_cli("scan", "ct", series_window_option, "--bank", bank, "--report", "r.html", "--heat-map", "heat.nii")
    page = Path("r.html").read_text()
    assert "(2-4)" in result.out
    assert "Slice 10: flagged" in page
    assert not re.search("Secret|987654321", result.out + result.err + page + str(Path("heat.nii").read_bytes()))
    heat = nibabel.load("heat.nii").get_fdata()
    assert sorted(np.argsort(heat.max((0, 1)))[-4:]) == [2, 3, 4, 10]


def test_scan_report_is_self_contained_and_escapes_names(run_cli, bank, images):
    name = Path("spot.png").rename("[bold]<b>&.png")
    result = run_cli("scan", name, "--bank", bank, "--mask", "mask.png", "--report", "r.html")
    page = Path("r.html").read_text()
    assert f"{name}: flagged" in result.out
    assert "[bold]&lt;b&gt;&amp;.png" in page
    assert "patient data" in page
    assert "research software" in page
    assert set(re.findall(r'(?:src|href)="(.{10})', page)) == {"data:image"}
    assert Path("r.html").stat().st_mode & 0o007 == 0


def test_scan_continues_after_damaged_file(run_cli, bank, images):
    Path("broken.png").write_text("not an image")
    result = run_cli("scan", "broken.png", "spot.png", "--bank", bank, "--json", "--study-size", 30, code=1)
    assert (result.json["image"], result.json["study_size"]) == ("spot.png", 30)
    assert "broken.png is damaged" in result.err


@pytest.mark.parametrize(
    ("arguments", "code", "expected_message"),
    [
        (["missing.png"], 1, "missing.png doesn't exist"),
        (["ct"], 1, "needs a window"),
        (["spot.png", "--set", "version=2"], 1, "Bad setting. version"),
        (["spot.png", "--set", "strength"], 1, "NAME=VALUE"),
        (["spot.png", "--preset", "x"], 1, "preset must be one of"),
        (["spot.png", "--version", 9], 1, "Version 9 doesn't exist"),
        (["spot.png", "--heat-map", "h.nii"], 1, "no position"),
        (["--report", "spot.png", "clear.png"], 2, ".html"),
        (["spot.png", "--report", "nowhere/r.html"], 2, "nowhere"),
        (["ct.nii.gz", "--heat-map", "ct.nii.gz"], 2, "overwrite"),
        (["spot.png", "clear.png", "--mask", "mask.png"], 2, "each"),
        ([], 2, "--list"),
        (["--list", "spot.png"], 1, "spot.png isn't UTF-8 text"),
        (["spot.png", "--export", "clear.png"], 1, "clear.png is a file"),
        (["spot.png", "--journal", "clear.png"], 1, "Can't keep results in clear.png"),
        (["spot.png", "--cases", "cases.csv"], 2, "--cases"),
        (["https://me:hush@pacs.invalid/web/studies/1/series/2"], 1, "not contain a user, password or query"),
    ],
)
def test_scan_rejects_invalid_arguments(run_cli, bank, images, series_window_option, arguments, code, expected_message):
    result = run_cli("scan", *arguments, "--bank", bank, "--json", code=code)
    assert expected_message in result.err
    assert not result.out


def set_study_uid():
    for file in Path("ct").iterdir():
        dataset = dcmread(file)
        dataset.StudyInstanceUID = "1.2.3"
        dataset.save_as(file)


def test_scan_exports_dicom_nifti_and_png_inputs(run_cli, bank, images, series_window_option):
    set_study_uid()
    result = run_cli(
        "scan",
        "ct",
        "ct.nii.gz",
        "spot.png",
        series_window_option,
        "--bank",
        bank,
        "--export",
        "out",
        "--candidates",
        0,
    )
    assert "Candidates below the threshold" not in result.out
    (seg,), (mask,), (png_mask,) = (Path("out").glob(f"*/{name}") for name in ("seg.dcm", "mask.nii.gz", "mask.png"))
    study = read_study("ct", "-100:155")
    assert sorted(read_mask(seg, study, ("1", "2"))) == sorted(read_mask(mask, study, ("1", "2"))) == [2, 3, 4, 10]
    assert read_mask(png_mask, read_study("spot.png"), ("1",))[0][69, 27]


def test_scan_reads_from_and_exports_to_dicomweb(run_cli, bank, series_window_option):
    set_study_uid()
    with run_orthanc() as orthanc, open_authenticated_relay(orthanc) as relay:
        url = relay.url + orthanc.upload_series(Path("ct"))
        result = run_cli("scan", url, series_window_option, "--bank", bank, "--export", relay.url, "--report", "r.html")
        Path("seg.dcm").write_bytes(*orthanc.download_instances("SEG"))
        assert len(orthanc.download_instances("SR")) == 1
    assert sorted(read_mask(Path("seg.dcm"), read_study("ct", "-100:155"), ("1", "2"))) == [2, 3, 4, 10]
    assert f"{url}: flagged" in result.out
    assert PASSWORD not in result.out + result.err + Path("r.html").read_text()


def test_scan_names_similar_cases_on_terminal_and_in_report(run_cli, bank, images):
    Path("cases").mkdir()
    arguments = "--similar", 2, "--cases", write_cases(Path("cases"), 40), "--report", "r.html"
    result = run_cli("scan", "spot.png", "--bank", bank, *arguments)
    assert result.out.count(" cases/") == Path("r.html").read_text().count("<br>cases/") == 4


@pytest.fixture
def scan_log(monkeypatch):
    """Record the names of scanned studies. An exception in `faults` is raised once, instead of scanning that study."""
    scan_log = SimpleNamespace(names=[], faults={})

    def record_scan(lens, study, *arguments, **options):
        name = study.path.name
        if name in scan_log.faults:
            raise scan_log.faults.pop(name)
        scan_log.names.append(name)
        return scan_study(lens, study, *arguments, **options)

    monkeypatch.setattr(scanner, "scan_study", record_scan)
    return scan_log


def test_scan_continues_after_memory_error(run_cli, bank, images, scan_log):
    scan_log.faults["clear.png"] = MemoryError()
    result = run_cli("scan", "clear.png", "spot.png", "--bank", bank, "--json", code=1)
    assert result.json["image"] == "spot.png"
    assert "clear.png doesn't fit" in result.err


@pytest.mark.parametrize("format_options", [["--json"], []])
@pytest.mark.parametrize(("fault", "code"), [(KeyboardInterrupt, 130), (MemoryError, 1)])
def test_resumed_scan_output_equals_uninterrupted_output(run_cli, bank, images, scan_log, format_options, fault, code):
    Path("list.txt").write_text("spot.png\nclear.png\n")
    command = ("scan", "--list", "list.txt", "--bank", bank, "--report", "r.html", *format_options)
    expected_output, page = run_cli(*command).out, Path("r.html").read_text()
    scan_log.faults["clear.png"] = fault()
    run_cli(*command, code=code)
    resumed = run_cli(*command)
    assert scan_log.names == ["spot.png", "clear.png"] * 2
    assert resumed.out == expected_output
    assert Path("r.html").read_text().count("data:image") == page.count("data:image")
    assert "1 of 2 results" in resumed.err


def test_resumed_scan_never_mixes_bank_versions(run_cli, bank, images, scan_log):
    command = ("scan", "spot.png", "clear.png", "--bank", bank, "--json", "--journal", "run.sqlite")
    scan_log.faults["clear.png"] = KeyboardInterrupt()
    run_cli(*command, code=130)
    Path("more.csv").write_text("image,mask,finding\nspot.png,mask.png,bright spot\n")
    run_cli("add", "more.csv", "--bank", bank)
    rerun = run_cli(*command)
    assert [line["bank_version"] for line in rerun.lines] == [2, 2]
    assert "add --version 1" in rerun.err
    scan_log.names.clear()
    assert [line["bank_version"] for line in run_cli(*command, "--version", 1).lines] == [1, 1]
    assert scan_log.names == ["clear.png"]


def test_remove_and_prune_clear_journals(run_cli, bank, images, scan_log):
    command = ("scan", "spot.png", "--bank", bank, "--json", "--version", 1, "--journal", "run.sqlite")
    run_cli(*command)
    stale_content = Path("run.sqlite").read_bytes()
    assert b"flagged" in stale_content
    for cleanup in (("remove", "--patient", "P0-0"), ("prune", "--keep", 5)):
        Path("run.sqlite").write_bytes(stale_content)
        run_cli(*cleanup, "--bank", bank)
        assert b"flagged" not in Path("run.sqlite").read_bytes()
