"""Detecting, counting and measuring the lesions of whole chest phantoms."""

import json
import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch

from easylens import InputError, Lens, scan_study
from easylens.asking import ask_study
from easylens.backbones.crops import CROP_GRID_SIZE, encode_crops
from easylens.backbones.encoder import Encoder
from easylens.bank.bank import Bank
from easylens.imaging import Study
from easylens.imaging.geometry import Geometry
from easylens.journal import Journal
from easylens.loading import ModelSource
from easylens.results.schema import build_slice_record
from easylens_cli.phantoms import TISSUE_LEVEL, VOXEL_MM, generate_phantom_study, write_phantoms, write_volume
from easylens_evaluation.arms import pinned
from easylens_evaluation.evaluation import evaluate
from easylens_indexer.cases import read_cases
from easylens_indexer.updating import add, remove
from easylens_reports.evaluation_page import write_evaluation


@pytest.fixture(scope="module")
def result(lens, encoder, held_out):
    return scan_study(lens, held_out[1], encoder, candidates=5, similar=3)


def build_study(voxels, study, step_scales=(1, 1, 1), origin=None):
    """Return `voxels` as a study with the steps of `study`, each multiplied by its scale."""
    origin = study.geometry.origins[0] if origin is None else origin
    geometry = Geometry.from_regular_grid(origin, study.geometry.steps * np.array(step_scales)[:, None], voxels.shape)
    return Study(Path("phantom"), voxels.astype(np.uint8), None, geometry)


def assert_same_positions(result, expected, tolerance_mm):
    positions = (np.array(sorted(finding.position_mm for finding in scan.findings)) for scan in (result, expected))
    np.testing.assert_allclose(*positions, atol=tolerance_mm)


def draw_sphere(shape, center_index, diameter_mm):
    offsets_mm = (np.moveaxis(np.indices(shape), 0, -1) - center_index) * VOXEL_MM
    return np.linalg.norm(offsets_mm, axis=-1) < diameter_mm / 2


def test_scan_study_gives_one_finding_per_lesion_with_position_size_and_side(result, held_out):
    phantom, _ = held_out
    assert (result.status, result.second_look, len(result.candidates)) == ("flagged", ("lung nodule",), 5)
    assert len(result.findings) == 3
    for center, diameter in phantom.nodules:
        finding = min(result.findings, key=lambda finding: np.linalg.norm(np.subtract(finding.position_mm, center)))
        assert finding.position_mm == pytest.approx(center, abs=1.5)
        assert finding.diameter_mm == pytest.approx(diameter, rel=0.2)
        assert finding.side == ("left" if center[0] > 0 else "right")
        assert finding.false_findings < 0.05 < result.candidates[0].false_findings
        predicted, reference = finding.region[finding.slice], phantom.mask[finding.slice]
        assert (predicted & reference).sum() > 0.7 * predicted.sum()
        assert np.ptp(finding.outline, axis=0) * 0.9 == pytest.approx([diameter] * 2, abs=2.5)


def test_scan_study_reports_rate_that_small_bank_supports(result):
    assert result.extrapolated
    (sentence,) = result.unexamined
    assert "support a rate of 0.35 false positives per study. The threshold for 0.25 is extrapolated" in sentence


def test_slice_records_agree_with_study(result):
    records = [build_slice_record(result, index) for index in range(len(result.scans))]
    records = json.loads(json.dumps(records, allow_nan=False))
    flagged_slices = {index for finding in result.findings for index in finding.slices}
    assert {record["slice"] for record in records if record["flagged"]} == flagged_slices
    assert sorted(finding["rank"] for record in records for finding in record["study_findings"]) == [1, 2, 3]
    assert records[0]["known_sizes"]["lung nodule"]["mm"] == pytest.approx([6, 13], abs=1.5)


def test_ask_study_leaves_images_unchanged_for_unrelated_question(lens, source, result):
    ask = partial(ask_study, lens, source.load(), source.backbone.processor, result, slices=1, max_new_tokens=2)
    assert ask("How many nodules are there?").rewritten_patch_count > 0
    assert ask("Is this an MRI?").rewritten_patch_count == 0


def test_cached_lookup_matches_database_lookup(study_bank, encoder, held_out, result):
    with Lens.open(study_bank, lookup="cached") as cached_lens:
        cached = scan_study(cached_lens, held_out[1], encoder, similar=3)
    expected_scores = [finding.score for finding in result.findings]
    assert [finding.score for finding in cached.findings] == pytest.approx(expected_scores, abs=1e-3)
    assert [case.case for case in cached.findings[0].similar] == [case.case for case in result.findings[0].similar]


def test_scan_study_ignores_nodule_like_object_outside_body(lens, encoder, held_out):
    voxels = generate_phantom_study(101, 0).voxels
    voxels[draw_sphere(voxels.shape, (24, 25, 192), 10)] = TISSUE_LEVEL
    result = scan_study(lens, build_study(voxels, held_out[1]), encoder, candidates=50)
    assert (result.status, result.findings) == ("not_flagged", [])
    assert min(candidate.box[3] for candidate in result.candidates) > 40


def test_scan_study_is_invariant_to_storage_order_and_noise(lens, encoder, held_out, result):
    phantom, study = held_out
    noisy = (phantom.voxels + np.random.default_rng(0).normal(0, 10, phantom.voxels.shape)).clip(0, 255)
    corner = study.geometry.voxel_to_position(len(study) - 1, 0, study.size[0] - 1)
    flipped = build_study(noisy[::-1, :, ::-1], study, (-1, 1, -1), corner)
    assert_same_positions(scan_study(lens, flipped, encoder), result, 1.5)


def test_scan_study_searches_thick_slices_with_bank_of_thin_ones(lens, encoder, held_out, result):
    phantom, study = held_out
    voxels = phantom.voxels.reshape(-1, 3, *phantom.voxels.shape[1:]).mean(1)
    thick = scan_study(lens, build_study(voxels, study, (3, 1, 1), study.geometry.origins[1]), encoder)
    assert thick.second_look == ("lung nodule",)
    thick_positions = np.array([finding.position_mm for finding in thick.findings])
    for finding in result.findings:
        assert np.linalg.norm(thick_positions - finding.position_mm, axis=1).min() < 3
    assert len(thick.findings) <= len(result.findings) + 1
    assert any("Its slices are 4.5 mm apart" in sentence for sentence in thick.unexamined)


def test_scan_study_rejects_other_window_and_explains_thin_stack(lens, encoder, held_out):
    phantom, study = held_out
    other = scan_study(lens, build_study(90 + phantom.voxels // 2, study), encoder)
    assert (other.status, other.findings, other.candidates) == ("foreign", [], [])
    thin = scan_study(lens, build_study(phantom.voxels[:4], study), encoder)
    assert not thin.second_look
    assert "too few" in thin.unexamined[0]
    with pytest.raises(InputError, match="candidates"):
        scan_study(lens, study, encoder, candidates=-1)


@pytest.mark.parametrize("scale", [10, 0.001])
def test_scan_study_refuses_impossible_pixel_spacing(lens, encoder, held_out, scale):
    phantom, study = held_out
    with pytest.raises(InputError, match=r"phantom measures .* Check the pixel spacing"):
        scan_study(lens, build_study(phantom.voxels, study, (1, scale, scale)), encoder)


def test_similar_cases_omit_withdrawn_patient_on_pinned_version(
    study_bank, study_cases, encoder, held_out, result, tmp_path
):
    assert [case.kind for case in result.findings[0].similar] == ["lesion"] * 3 + ["look_alike"] * 3
    nearest = result.findings[0].similar[0].case
    (patient,) = [case.patient for case in study_cases if f"{case.id:016x}" == nearest]
    with Bank.open(shutil.copytree(study_bank, tmp_path / "bank")) as bank:
        remove(bank, patient=patient)
    with Lens.open(tmp_path / "bank", version=1) as pinned_lens:
        similar = scan_study(pinned_lens, held_out[1], encoder, similar=3).findings[0].similar
    assert len(similar) == 6
    assert nearest not in {case.case for case in similar}


def test_add_learns_from_crop_and_rejected_candidate(study_bank, source, held_out, result, tmp_path):
    phantom, study = held_out
    x0, y0, _, _ = result.findings[0].box
    box = np.s_[:, y0 - 20 : y0 + 30, x0 - 20 : x0 + 30]
    write_volume(tmp_path / "cube.nii", phantom.voxels[box])
    write_volume(tmp_path / "mask.nii", phantom.mask[box])
    position = ",".join(map(str, result.candidates[0].position_mm))
    rows = ["image,mask,finding,x_mm,y_mm,z_mm,diameter_mm,role,read", "cube.nii,mask.nii,lung nodule,,,,,,"]
    (tmp_path / "cases.csv").write_text("\n".join([*rows, f"{study.path},,lung nodule,{position},6,rejected,partial"]))
    crop, reviewed = sorted(read_cases(tmp_path / "cases.csv"), key=lambda case: not case.findings)
    with Bank.open(shutil.copytree(study_bank, tmp_path / "bank")) as bank:
        min_rate = bank.open_snapshot().read_group("scorer_0")["gate_finest"]
        add(bank, [crop, reviewed], source)
        snapshot = bank.open_snapshot()
        assert crop.id in snapshot.read_columns("lesions_3d")["case"]
        assert (snapshot.read_columns("look_alikes_3d")["case"] == reviewed.id).sum() == 1
        assert snapshot.read_group("scorer_0")["gate_finest"] == min_rate  # neither case counts false positives


def test_add_of_masses_detects_mass_on_other_side_and_keeps_nodules(
    study_bank, source, encoder, held_out, result, tmp_path
):
    def add_mass(seed, column, diameter_mm):
        voxels = generate_phantom_study(seed, 0).voxels
        mask = draw_sphere(voxels.shape, (24, 192, column), diameter_mm)
        return np.where(mask, TISSUE_LEVEL, voxels), mask

    rows = ["image,mask,finding,patient"]
    for seed, diameter_mm in ((300, 66), (302, 58)):
        for name, voxels in zip((f"{seed}.nii", f"{seed}-mask.nii"), add_mass(seed, 118, diameter_mm), strict=True):
            write_volume(tmp_path / name, voxels)
        rows.append(f"{seed}.nii,{seed}-mask.nii,lung nodule,{seed}")
    (tmp_path / "cases.csv").write_text("\n".join(rows))
    with Bank.open(shutil.copytree(study_bank, tmp_path / "bank")) as bank:
        add(bank, read_cases(tmp_path / "cases.csv"), source)
    with Lens.open(tmp_path / "bank") as lens:
        (mass,) = scan_study(lens, build_study(add_mass(301, 266, 62)[0], held_out[1]), encoder).findings
        assert (mass.side, mass.diameter_mm) == ("left", pytest.approx(62, rel=0.25))
        assert_same_positions(scan_study(lens, held_out[1], encoder), result, 1.5)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_scan_study_on_gpu_matches_cpu(lens, source, held_out, result):
    gpu_source = ModelSource(source.name, "cuda", "float32")
    on_gpu = scan_study(lens, held_out[1], Encoder(gpu_source.load(), gpu_source.backbone))
    expected_scores = [finding.score for finding in result.findings]
    assert [finding.score for finding in on_gpu.findings] == pytest.approx(expected_scores, abs=0.1)
    assert_same_positions(on_gpu, result, 0.5)


def test_evaluate_reports_3d_and_slice_detection(study_bank, source, tmp_path):
    cases = read_cases(write_phantoms(tmp_path, (), studies=[200]))
    with Bank.open(study_bank) as bank:
        arms = [pinned(bank, None, "report", {})]
    evaluation = evaluate(cases, arms, source, tasks=["studies"], journal=Journal(), progress=lambda *_: None)
    volume_arm, slice_arm = evaluation.figures["tasks"]["studies"]["arms"].values()
    assert (volume_arm["cpm"].value, volume_arm["cpm"].count, volume_arm["false_findings"].value) == (1, 5, 0)
    assert volume_arm["size_error_mm"].value < 1
    assert slice_arm["flagged"].value == 0  # four patients can't calibrate slice detection
    write_evaluation(tmp_path / "page.html", evaluation, source.backbone.frame)
    assert "first stage alone" in (tmp_path / "page.html").read_text()


@pytest.mark.parametrize("family", ["idefics3", "gemma3", "gemma4", "llava", "qwen2_5_vl", "qwen3_vl"])
def test_encode_crops_keeps_spatial_layout_for_every_family(tiny_model, family):
    source = ModelSource(str(tiny_model(family)), "cpu", "float32")
    encoder, crops = Encoder(source.load(2), source.backbone), torch.full((3, 6, 40, 40), 0.2)
    crops[1, 4, :16, 24:] = 1
    tokens = encode_crops(encoder, crops, 1)
    assert tokens.shape[:4] == (3, 6, CROP_GRID_SIZE, CROP_GRID_SIZE)
    torch.testing.assert_close(tokens[0], tokens[2])
    view, row, column = np.unravel_index(
        (tokens[1] - tokens[0]).norm(dim=-1).numpy().argmax(), (6, CROP_GRID_SIZE, CROP_GRID_SIZE)
    )
    assert (view, row < 2, column > 2) == (4, True, True)
