"""Synthetic images of Gaussian noise with bright discs (spots) at known positions, and cases files for them."""

import numpy as np
from PIL import Image

SPOT_RADIUS_FRACTION = 0.04  # of the image's shorter side
WHITE = (255, 255, 255)


def spot_image(seed, size=(96, 96), spots=(), colour=WHITE):
    """Return an RGB image of `size` (width, height) and its mask. `spots` are (x, y) as fractions of the image."""
    width, height = size
    rng = np.random.default_rng(seed)
    pixels = rng.normal(70, 8, (height, width, 1)).clip(0, 255).repeat(3, 2).astype(np.uint8)
    rows, columns = np.indices((height, width)) + 0.5
    mask = np.zeros((height, width), bool)
    for x, y in spots:
        mask |= np.hypot(columns - x * width, rows - y * height) <= SPOT_RADIUS_FRACTION * min(size)
    pixels[mask] = colour
    return Image.fromarray(pixels), mask


def write_cases(directory, count, *, seed=0, healthy_count=0, finding="bright spot", colour=WHITE, size=(96, 96)):
    """Write `count` cases with one spot, then `healthy_count` with none, and return the path of their cases file.

    Case `i` is the image `{seed}-{i}.png`, of patient `P{seed}-{i}`.
    """
    directory.mkdir(parents=True, exist_ok=True)
    lines = ["image,mask,patient,finding"]
    for index in range(count + healthy_count):
        name = f"{seed}-{index}"
        has_spot = index < count
        spots = np.random.default_rng([seed, index, 1]).uniform(0.1, 0.9, (int(has_spot), 2))
        image, mask = spot_image([seed, index], size, spots, colour)
        image.save(directory / f"{name}.png")
        if has_spot:
            Image.fromarray(mask).save(directory / f"{name}-mask.png")
            lines.append(f"{name}.png,{name}-mask.png,P{name},{finding}")
        else:
            lines.append(f"{name}.png,,P{name},")
    cases_path = directory / f"cases-{seed}.csv"
    cases_path.write_text("\n".join(lines) + "\n")
    return cases_path
