"""Warnings about a version, for the bank's owner."""

from easylens.bank.snapshot import Snapshot
from easylens.detection.image_arrays import DetectorArrays, OodReference
from easylens.detection.volume.requirements import (
    FORMAT_1_NOTE,
    FORMAT_2_GAINS,
    MIN_LESION_COUNT,
    MIN_PATIENT_COUNT,
    has_volume_model,
)
from easylens.numerics.calibration import ImageCalibration
from easylens.numerics.stored_arrays import format_group_name
from easylens_indexer.versions.withdrawals import find_withdrawn_traces

MAX_GROWTH_FACTOR = 2  # a rebuild is due once a bank, or a finding, is this many times what it was fitted on


def collect_warnings(snapshot: Snapshot) -> list[str]:
    """Return the version's warnings as sentences, with the reasons for a rebuild last."""
    description, case_manifest = snapshot.description, snapshot.read_group("ledger")
    warnings, rebuild_reasons = [], []
    if not snapshot.get_row_count("prototypes"):
        warnings.append("The bank holds no lesions, so no lens can open this version.")
    if find_withdrawn_traces(case_manifest, snapshot.state):
        rebuild_reasons.append("its averages still hold a share of a withdrawn patient")
    if description.case_count > MAX_GROWTH_FACTOR * description.fitted_case_count:
        rebuild_reasons.append(
            f"it was fitted on {description.fitted_case_count:,} cases and now has {description.case_count:,}"
        )
    if unidentified_count := int((case_manifest["case"] == case_manifest["patient"]).sum()):
        warnings.append(
            f"{unidentified_count:,} of the cases have no patient id, so each counts as a separate patient unless it "
            "shares a DICOM study with another. If more of them share a patient, there will be more false positives "
            "than stated. Add the cases again with a patient column."
        )
    for finding_index, name in enumerate(description.findings):
        group_name = format_group_name("detector", finding_index)
        if group_name not in snapshot.groups:
            continue
        arrays, label = snapshot.read_group(group_name), repr(name) if name else "its lesions"
        if not ImageCalibration.is_stored_in(arrays):
            warnings.append(
                f"The bank has too few patients to set a false-alarm rate for {label} on single images: it takes "
                "about 25. Until then their results are uncalibrated, and nothing in them is rewritten or cued."
            )
        if OodReference.from_arrays(arrays).surroundings_descriptors is None and not description.recipe.dtype:
            rebuild_reasons.append(
                f"it was built in format 1, which rejects noisy scans of {label} as out of distribution"
            )
        if not rebuild_reasons and DetectorArrays.from_arrays(arrays).growth_factor > MAX_GROWTH_FACTOR:
            rebuild_reasons.append(f"it has over {MAX_GROWTH_FACTOR} times the images of {label} that it was fitted on")
    warnings += _describe_volume_detection(snapshot)
    return warnings + [f"A rebuild is due: {reason}." for reason in rebuild_reasons]


def _describe_volume_detection(snapshot: Snapshot) -> list[str]:
    """Return a sentence for each finding whose volumes give it no 3-D detection, or one of an earlier format."""
    description, sentences = snapshot.description, []
    for finding_index, name in enumerate(description.findings):
        label = repr(name) if name else "its lesions"
        if reason := description.volume_skip_reasons.get(name):
            sentences.append(f"3-D detection of {label} is off, so volumes are scanned slice by slice: {reason}.")
        if format_group_name("embedding", finding_index) in snapshot.groups:
            sentences.append(f"3-D detection of {label} was built in format 2: {FORMAT_2_GAINS}.")
    if description.recipe.is_thresholded and not description.recipe.dtype:
        sentences.append(FORMAT_1_NOTE)
    return sentences


def explain_volume_detection(snapshot: Snapshot) -> dict[str, str | None]:
    """Return, by finding name, why it has no 3-D detector; or None if it has one."""
    description = snapshot.description
    default_reason = (
        f"it takes {MIN_LESION_COUNT} lesions in volumes, and whole studies of {MIN_PATIENT_COUNT} patients"
    )
    if not description.recipe.is_thresholded:
        default_reason = "the paper's method has none"
    reasons: dict[str, str | None] = {}
    for finding_index, name in enumerate(description.findings):
        has_detector = has_volume_model(snapshot.groups, finding_index)
        reasons[name] = None if has_detector else description.volume_skip_reasons.get(name, default_reason)
    return reasons
