"""Checks that two scans are a prior and a current one of the same patient."""

import numpy as np
from scipy import ndimage

from easylens.comparison.local_matching import SEARCH_VOXELS, build_offsets, correlate_blocks
from easylens.comparison.registration import Registration, register_studies
from easylens.errors import InputError
from easylens.imaging import Study
from easylens.measurement.lesion_grid import has_depth
from easylens.names import normalize_patient_id

OVERRIDE_ADVICE = "If they are of one patient, pass --same-patient (in Python, same_patient=True)."
BLOCK_HALF_WIDTH = 8  # voxels
BLOCK_COUNTS = (30, 150)  # the first suffices if its agreement reaches `CERTAIN_AGREEMENT`
AGREEMENT_QUANTILE = 0.95  # of the blocks' scores, since disease may have changed most of them
CERTAIN_AGREEMENT, MIN_AGREEMENT = 0.15, 0.07
# Of the largest possible overlap, tried in turn: a small overlap can correlate well by chance.
MIN_OVERLAP_FRACTIONS = (0.7, 0.25)
DETAIL_SIGMAS = 0.6, 1.5  # voxels
MIN_DETAIL_VARIANCE = 1e-5
PEAK_RADIUS = 3  # voxels


def check_pair(prior: Study, current: Study, same_patient: bool = False) -> int | None:
    """Return the days between two scans, or None without dates. Raise `InputError` if their headers rule them out."""
    for study in (prior, current):
        if not has_depth(study):
            raise InputError(f"{study.path} can't be compared: it isn't a volume with patient coordinates.")
    if not same_patient and len(_list_patient_ids(prior, current)) > 1:
        raise InputError(f"{prior.path} and {current.path} have different patient ids. {OVERRIDE_ADVICE}")
    if not (prior.study_date and current.study_date):
        return None
    if prior.study_date > current.study_date:
        raise InputError(
            f"The prior scan, {prior.path}, is from {prior.study_date}, and the current one, {current.path}, from "
            f"{current.study_date}. Swap them."
        )
    return (current.study_date - prior.study_date).days


def register_pair(prior: Study, current: Study, same_patient: bool = False) -> Registration:
    """Register two scans. Unless `same_patient`, raise `InputError` if their ids or their anatomy differ."""
    check_pair(prior, current, same_patient)
    attempts = []
    for min_overlap_fraction in MIN_OVERLAP_FRACTIONS:
        if registration := register_studies(prior, current, min_overlap_fraction):
            attempts.append((measure_agreement(registration), registration))
            if attempts[-1][0] >= MIN_AGREEMENT:
                return registration
    if not attempts:
        raise InputError(f"{prior.path} and {current.path} can't be registered: they overlap too little.")
    agreement, registration = max(attempts, key=lambda attempt: attempt[0])
    if not same_patient:
        raise InputError(
            f"The anatomy of {prior.path} and {current.path} doesn't register: its agreement is {agreement:.2f}, below "
            f"{MIN_AGREEMENT:g}. They may show different patients or body parts. {OVERRIDE_ADVICE}"
        )
    return registration


def measure_agreement(registration: Registration) -> float:
    """Return how well the fine structure of the best-matching parts of the body agrees, from 0 to about 0.5.

    A deformation can match any two chests in outline. So small blocks are matched rigidly, and each scores its
    correlation times the height of that peak, which an edge, such as the skin, lacks.
    """
    prior, current = registration.prior, registration.current
    positions = current.sample_body_positions(10 * BLOCK_COUNTS[-1])
    mapped = np.array([registration.map_to_prior(position) for position in positions])
    is_shared = current.covers_positions(positions) & prior.covers_positions(mapped)
    pairs = list(zip(positions[is_shared], mapped[is_shared], strict=True))
    offsets, search_offsets = (
        build_offsets(BLOCK_HALF_WIDTH + margin) * current.voxel_mm for margin in (0, SEARCH_VOXELS)
    )
    weights, shifts = np.full(offsets.shape[:3], 1 / offsets[..., 0].size), build_offsets(SEARCH_VOXELS)
    scores: list[float] = []
    for count in BLOCK_COUNTS:
        for position, prior_position in pairs[len(scores) : count]:
            template = _normalize_details(current.sample_intensities(position + offsets))
            block = _normalize_details(
                prior.sample_intensities(prior_position + search_offsets @ registration.rotation)
            )
            correlations = correlate_blocks(block, template, weights)
            distances = np.linalg.norm(shifts - shifts.reshape(-1, 3)[correlations.argmax()], axis=-1)
            peak = correlations.max()
            scores.append(peak * (peak - correlations[distances >= PEAK_RADIUS].max()))
        if (agreement := float(np.quantile(scores or [0], AGREEMENT_QUANTILE))) >= CERTAIN_AGREEMENT:
            break
    return agreement


def _list_patient_ids(*studies: Study) -> set[str]:
    return {normalize_patient_id(study.patient) for study in studies if study.patient}


def _normalize_details(values: np.ndarray) -> np.ndarray:
    """Return the band-passed values over their local amplitude, so that faint structure counts as much as an edge."""
    fine, coarse = (ndimage.gaussian_filter(values.astype(float), sigma) for sigma in DETAIL_SIGMAS)
    variances = ndimage.gaussian_filter((fine - coarse) ** 2, DETAIL_SIGMAS[1])
    return np.asarray((fine - coarse) / np.sqrt(variances + MIN_DETAIL_VARIANCE))
