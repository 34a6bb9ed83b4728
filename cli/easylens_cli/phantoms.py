"""Generators of synthetic chest slices and volumes, with small nodules among vessels."""

import csv
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import nibabel
import numpy as np
from PIL import Image, ImageDraw
from scipy import ndimage

from easylens.imaging.geometry import LPS_TO_RAS

IMAGE_SIZE = 384
FINDING_NAME = "lung nodule"
LUNG_LEVEL, FAT_LEVEL, TISSUE_LEVEL, BONE_LEVEL = 28, 165, 190, 250  # approximate gray levels in a lung window
NODULE_RADII = 4.5, 7.5  # in pixels; a SmolVLM patch covers 12 at this image size
SLICE_COUNT, VESSEL_COUNT, NODULES_PER_STUDY = 48, 150, 5  # per volume
VOXEL_MM, ORIGIN_MM = np.array([1.5, 0.9, 0.9]), np.array([-173.0, -173.0, 0.0])
STUDY_DIAMETERS_MM = 6.0, 13.0
_Y, _X = np.mgrid[:IMAGE_SIZE, :IMAGE_SIZE]


class Phantom(NamedTuple):
    image: Image.Image
    mask: np.ndarray  # [rows, columns] of bool


class PhantomStudy(NamedTuple):
    voxels: np.ndarray  # [slices, rows, columns] of uint8
    mask: np.ndarray  # [slices, rows, columns] of bool
    nodules: list[tuple[tuple[float, ...], float]]  # (LPS center, diameter), in millimeters


def _draw_chest(rng: np.random.Generator, include_vessels: bool) -> tuple[np.ndarray, np.ndarray]:
    """Return a slice's gray levels and its lung mask, both [rows, columns]."""
    x, y = IMAGE_SIZE / 2 + rng.uniform(-8, 8, 2)
    width, height = IMAGE_SIZE * rng.uniform(0.42, 0.47), IMAGE_SIZE * rng.uniform(0.32, 0.37)

    def draw_ellipse(x_offset: float, y_offset: float, x_radius: float, y_radius: float) -> np.ndarray:
        """Return an elliptical mask. Offsets and radii are in units of the body's half width and half height."""
        return np.hypot(((_X - x) / width - x_offset) / x_radius, ((_Y - y) / height - y_offset) / y_radius) < 1

    pixels = np.where(draw_ellipse(0, 0, 0.92, 0.9), TISSUE_LEVEL, draw_ellipse(0, 0, 1, 1) * FAT_LEVEL).astype(float)
    heart = draw_ellipse(rng.uniform(0.05, 0.15), -0.2, *rng.uniform(0.24, 0.32, 2) * (1, 1.3))
    lungs = np.zeros_like(heart)
    for side in (-1, 1):
        lung = draw_ellipse(side * 0.44, 0, rng.uniform(0.32, 0.36), rng.uniform(0.62, 0.7)) & ~heart
        tree = _draw_vessel_tree(rng, x + side * 0.16 * width, y, side)[lung] if include_vessels else 0
        pixels[lung] = LUNG_LEVEL + (TISSUE_LEVEL - LUNG_LEVEL) * tree
        lungs |= lung
    for angle in np.linspace(0, 2 * np.pi, 12, endpoint=False) + rng.uniform(0, 0.5):
        pixels[draw_ellipse(0.86 * np.cos(angle), 0.83 * np.sin(angle), 0.035, 0.04)] = BONE_LEVEL
    pixels[draw_ellipse(0, 0.52, 0.11, 0.15)] = BONE_LEVEL - 20
    return pixels, lungs


def generate_phantom_slice(seed: int, nodule: bool = True) -> Phantom:
    """Return a chest slice and its nodule mask. A `seed` gives the same anatomy with and without the nodule."""
    rng = np.random.default_rng(seed)
    pixels, lungs = _draw_chest(rng, include_vessels=True)
    noise = ndimage.gaussian_filter(rng.normal(0, 10, pixels.shape), 0.7)

    mask = np.zeros_like(lungs)
    if nodule:
        row, column = rng.choice(np.argwhere(ndimage.distance_transform_edt(lungs) > NODULE_RADII[1] + 4))
        mask = np.hypot((_X - column) * rng.uniform(0.9, 1.1), _Y - row) <= rng.uniform(*NODULE_RADII)
        pixels[mask] = TISSUE_LEVEL - rng.uniform(0, 25)
    pixels = ndimage.gaussian_filter(pixels, 0.9) + noise
    return Phantom(Image.fromarray(pixels.clip(0, 255).astype(np.uint8)), mask)


def generate_phantom_study(seed: int, nodules: int) -> PhantomStudy:
    """Return a chest volume with randomly oriented vessels and `nodules` spherical nodules."""
    rng = np.random.default_rng(seed)
    pixels, lungs = _draw_chest(rng, include_vessels=False)
    volume = np.repeat(pixels[None], SLICE_COUNT, 0).astype(np.float32)
    mask = np.zeros(volume.shape, bool)
    pleural_distance_mm = ndimage.distance_transform_edt(lungs) * VOXEL_MM[1]
    lung_points_mm = np.argwhere(pleural_distance_mm > STUDY_DIAMETERS_MM[1]) * VOXEL_MM[1:]

    def sample_position(margin_mm: float) -> np.ndarray:
        return np.array([rng.uniform(margin_mm, SLICE_COUNT * VOXEL_MM[0] - margin_mm), *rng.choice(lung_points_mm)])

    for _ in range(VESSEL_COUNT):
        start, direction, radius = sample_position(0), rng.normal(size=3), rng.triangular(0.6, 0.8, 2.6)
        for step in np.arange(-20, 20, radius):
            box, coverage = rasterize_sphere(start + step * direction / np.linalg.norm(direction), radius)
            vessel_levels = LUNG_LEVEL + (TISSUE_LEVEL - LUNG_LEVEL) * coverage
            volume[box] = np.maximum(volume[box], vessel_levels * lungs[box[1:]])
    placed_nodules: list[tuple[np.ndarray, float]] = []
    while len(placed_nodules) < nodules:
        center, diameter = sample_position(STUDY_DIAMETERS_MM[1]), rng.uniform(*STUDY_DIAMETERS_MM)
        if all(np.linalg.norm(center - other) > 3 * STUDY_DIAMETERS_MM[1] for other, _ in placed_nodules):
            box, coverage = rasterize_sphere(center, diameter / 2)
            volume[box] = np.maximum(volume[box], LUNG_LEVEL + (TISSUE_LEVEL - LUNG_LEVEL) * coverage)
            mask[box] |= coverage > 0.5
            placed_nodules.append((center, diameter))
    volume += 5 * rng.standard_normal(volume.shape, np.float32)
    lps_nodules = [(tuple((center[::-1] + ORIGIN_MM).tolist()), diameter) for center, diameter in placed_nodules]
    return PhantomStudy(volume.clip(0, 255).astype(np.uint8), mask, lps_nodules)


def write_volume(path: Path, voxels: np.ndarray) -> Path:
    """Write `voxels`, [slices, rows, columns], as NIfTI with the phantom geometry, and return `path`."""
    affine = LPS_TO_RAS @ nibabel.affines.from_matvec(np.diag(VOXEL_MM[::-1]), ORIGIN_MM)
    nibabel.save(nibabel.Nifti1Image(voxels.astype(np.uint8).T, affine), path)
    return path


def write_phantoms(
    output_directory: Path, seeds: Iterable[int], nodule: bool = True, studies: Iterable[int] = ()
) -> Path:
    """Write one slice per seed in `seeds` and one volume per seed in `studies`, and return the cases file's path.

    Each case has its own patient id.
    """
    output_directory.mkdir(parents=True, exist_ok=True)
    with (output_directory / "cases.csv").open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["image", "mask", "patient", "finding"])
        for seed in seeds:
            image, mask = generate_phantom_slice(seed, nodule)
            name, mask_name = f"phantom-{seed}.png", f"mask-{seed}.png" if nodule else ""
            image.save(output_directory / name)
            if nodule:
                Image.fromarray(mask).save(output_directory / mask_name)
            writer.writerow([name, mask_name, f"phantom-{seed}", FINDING_NAME if nodule else ""])
        for seed in studies:
            study, name = generate_phantom_study(seed, NODULES_PER_STUDY), f"study-{seed}"
            paths = (
                write_volume(output_directory / f"{name}.nii.gz", study.voxels),
                write_volume(output_directory / f"{name}-mask.nii.gz", study.mask),
            )
            writer.writerow([*(path.name for path in paths), name, FINDING_NAME])
    return output_directory / "cases.csv"


def rasterize_sphere(center_mm: np.ndarray, radius_mm: float) -> tuple[tuple[slice, ...], np.ndarray]:
    """Return a sphere's bounding box in the volume, and the fraction of each voxel in the box that it covers."""
    start_index, stop_index = (
        ((center_mm + sign * (radius_mm + 2)) / VOXEL_MM).astype(int).clip(0, (SLICE_COUNT, IMAGE_SIZE, IMAGE_SIZE))
        for sign in (-1, 1)
    )
    offsets = (np.moveaxis(np.indices(stop_index - start_index), 0, -1) + start_index) * VOXEL_MM - center_mm
    coverage = 0.5 + (radius_mm - np.linalg.norm(offsets, axis=-1)) / 1.2
    return tuple(map(slice, start_index, stop_index, strict=True)), coverage.clip(0, 1)


def _draw_vessel_tree(rng: np.random.Generator, x: float, y: float, side: int) -> np.ndarray:
    """Return [rows, columns] of intensity in [0, 1]: a vessel tree from the hilum, and through-plane vessels."""
    scale = 3  # supersampling factor, for antialiasing
    canvas = Image.new("L", (IMAGE_SIZE * scale,) * 2)
    draw = ImageDraw.Draw(canvas)
    branches = [(np.array([x, y]), angle + rng.normal(0, 0.2), 4.0) for angle in (-1.0, -0.3, 0.4, 1.1)]
    while branches:
        start, angle, thickness = branches.pop()
        end = start + rng.uniform(14, 30) * np.array([side * np.cos(angle), np.sin(angle)])
        draw.line([*start * scale, *end * scale], fill=int(rng.uniform(110, 230)), width=round(thickness * scale))
        if thickness > 1.2:
            branches += [
                (end, angle + direction_sign * rng.uniform(0.1, 0.7), thickness * 0.62) for direction_sign in (-1, 1)
            ]
    for center in rng.uniform(0, IMAGE_SIZE, (260, 2)):
        draw.circle(tuple(center * scale), rng.triangular(0.7, 1, 3.2) * scale, fill=int(rng.uniform(120, 255)))
    return np.asarray(canvas.reduce(scale)) / 255
