"""Landmark error and CPU time of the registration of two scans, beside elastix's defaults where it is installed.

Landmark files are in elastix's format: the word "point", a count, and a line of LPS millimeters for each.
"""

import argparse
import time
from importlib.util import find_spec
from tempfile import TemporaryDirectory

import numpy as np
import SimpleITK as sitk
import torch

from easylens import read_study
from easylens.comparison.local_matching import match_position
from easylens.comparison.pairing import register_pair


def map_with_elastix(prior_path: str, current_path: str, landmarks_path: str) -> np.ndarray:
    """Return the prior scan's landmarks in the current one, after the default rigid and B-spline stages."""
    import itk

    fixed, moving = (itk.imread(path, itk.F) for path in (prior_path, current_path))
    parameters = itk.ParameterObject.New()
    for stage in ("rigid", "bspline"):
        parameters.AddParameterMap(parameters.GetDefaultParameterMap(stage))
    _, transform = itk.elastix_registration_method(fixed, moving, parameter_object=parameters, number_of_threads=1)
    with TemporaryDirectory() as directory:
        fields = itk.transformix_pointset(
            moving, transform, fixed_point_set_file_name=landmarks_path, output_directory=directory
        )
    first_column = list(fields[0]).index("OutputPoint") + 3
    return np.array(fields)[:, first_column : first_column + 3].astype(float)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.registration", description=__doc__)
    for name in ("prior", "current", "prior_landmarks", "current_landmarks"):
        parser.add_argument(name)
    parser.add_argument("--window", default="lung")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    sitk.ProcessObject.SetGlobalDefaultNumberOfThreads(1)
    landmarks, expected = (
        np.loadtxt(path, skiprows=2) for path in (arguments.prior_landmarks, arguments.current_landmarks)
    )

    start = time.process_time()
    registration = register_pair(
        read_study(arguments.prior, arguments.window), read_study(arguments.current, arguments.window)
    )
    prior, current = registration.prior, registration.current
    is_inside = prior.covers_positions(landmarks) & current.covers_positions(expected)
    mapped = [match_position(prior, current, registration.map_to_current, point)[0] for point in landmarks[is_inside]]
    results = {"EasyLens": (np.array(mapped), time.process_time() - start)}
    if find_spec("itk"):
        start = time.process_time()
        points = map_with_elastix(arguments.prior, arguments.current, arguments.prior_landmarks)
        results["elastix"] = points[is_inside], time.process_time() - start

    print(f"| {is_inside.sum()} landmarks | Median error | 90th percentile | CPU |\n|---|---|---|---|")
    for name, (points, seconds) in results.items():
        median, high = np.quantile(np.linalg.norm(points - expected[is_inside], axis=1), [0.5, 0.9])
        print(f"| {name} | {median:.2f} mm | {high:.2f} mm | {seconds:.1f} s |")


if __name__ == "__main__":
    main()
