"""How each model family's authors present scans to it. This module imports no torch, so remote clients can use it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from PIL import Image

from easylens.imaging.stamps import get_stamped_window
from easylens.imaging.windows import is_ct_window


@dataclass(frozen=True)
class Presentation:
    """A family's input conventions, as its authors document them. By default, bare images precede the text."""

    ct_window: str | None = None  # the default window of a new CT bank
    slice_label: str | None = None  # the text after each slice; {number} counts the prompt's slices from 1

    def build_slice_labels(self, images: Sequence[Image.Image]) -> list[str]:
        """Return the text that follows each of a prompt's images, or [] if the family or the images take none.

        Slices are recognized by their window: one image in a CT window, or several in any window.
        """
        if self.slice_label is None:
            return []
        windows = list(map(get_stamped_window, images))
        if not all(window and (len(images) > 1 or is_ct_window(window)) for window in windows):
            return []
        return [self.slice_label.format(number=number) for number in range(1, len(images) + 1)]


# By family. The source is notebooks/1.5/high_dimensional_ct_hugging_face.ipynb in Google-Health/medgemma.
_PRESENTATIONS = {"gemma3": Presentation(ct_window="medgemma-1.5", slice_label="SLICE {number}")}


def get_presentation(family: str | None) -> Presentation:
    """Return the presentation of `family`, as in `Recipe.family`."""
    return _PRESENTATIONS.get(family or "", Presentation())


def get_processor_presentation(processor: Any) -> Presentation:
    """Return the presentation for a transformers processor, whose class is named after its family."""
    return get_presentation(type(processor).__name__.removesuffix("Processor").lower())
