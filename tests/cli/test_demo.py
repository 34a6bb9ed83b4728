from pathlib import Path

import numpy as np
from scipy import ndimage

from easylens_cli.phantoms import generate_phantom_slice


def test_phantom_with_nodule_differs_from_healthy_one_only_at_nodule():
    (image, mask), healthy = generate_phantom_slice(3), generate_phantom_slice(3, nodule=False)
    changed = np.asarray(image) != np.asarray(healthy.image)
    assert 50 < mask.sum() < 200
    assert not healthy.mask.any()
    assert changed[mask].mean() > 0.9
    assert ndimage.distance_transform_edt(~mask)[changed].max() < 6


def test_demo_is_repeatable_and_labels_output_as_synthetic(run_cli, tiny_model):
    demo = ("demo", "--model", tiny_model(), "--cases", 4, "--studies", 0)
    assert run_cli(*demo).out.count("With the lens") == 2
    second_run = run_cli(*demo, "--json")
    assert [(line["has_nodule"], line["bank_version"]) for line in second_run.lines] == [(True, 1), (False, 1)]
    assert "synthetic" in second_run.err
    assert "synthetic" in Path("easylens-demo/report.html").read_text()
