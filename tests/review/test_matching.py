"""Matching of findings to labels, and of proposals to the reader's annotations."""

from types import SimpleNamespace

import numpy as np

from easylens_review.decisions import Annotation, Location, Reading, StudyRecord
from easylens_review.detection_counts import DetectionCounts, count_detections


def create_mask(*columns, slice_index=0):
    plane = np.zeros((1, 20), bool)
    plane[0, list(columns)] = True
    return {slice_index: plane}


def count_findings(findings, lesions, rejected=None, ignore=None, complete=True):
    labels = SimpleNamespace(lesions=lesions, rejected=rejected or {}, ignore=ignore or {}, complete=complete)
    return count_detections([SimpleNamespace(name=name, region=region) for name, region in findings], labels)


def create_location(x, name="nodule"):
    return Location(slice=0, x=x, y=0, position_mm=None, diameter=6, name=name)


def match_locations(proposals, annotated_locations):
    annotations = tuple(Annotation(location=location, role="lesion") for location in annotated_locations)
    return StudyRecord.model_construct(pixel_mm=1, reading=Reading(annotations=annotations)).match_annotations(
        proposals
    )


def test_count_detections_counts_each_overlapped_lesion_once():
    lesions = {"nodule": create_mask(1, 2, 5, 9) | create_mask(1, slice_index=2)}
    findings = [("nodule", create_mask(2, 3, 4, 5)), ("nodule", create_mask(1))]
    assert count_findings(findings, lesions) == DetectionCounts(lesions=4, detected=2, false_positives=0, unlabeled=0)


def test_count_detections_requires_matching_name():
    assert count_findings([("cyst", create_mask(1))], {"nodule": create_mask(1)}) == (1, 0, 1, 0)


def test_count_detections_counts_false_positives_only_in_labeled_tissue():
    findings = [("nodule", create_mask(column)) for column in (1, 5, 9)]
    regions = {"rejected": create_mask(1), "ignore": create_mask(5)}
    assert count_findings(findings, {}, **regions) == (0, 0, 2, 1)
    assert count_findings(findings, {}, **regions, complete=False) == (0, 0, 1, 2)


def test_match_annotations_pairs_renamed_and_nearby_locations():
    proposals = [create_location(0), create_location(10), create_location(20)]
    assert match_locations(proposals, [create_location(12), create_location(0, "cyst"), create_location(24)]) == {
        0: 1,
        1: 0,
    }


def test_match_annotations_keeps_decision_on_its_own_proposal():
    assert match_locations([create_location(0), create_location(3)], [create_location(0), create_location(-2)]) == {
        0: 0
    }
