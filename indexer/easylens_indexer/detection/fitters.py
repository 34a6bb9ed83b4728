"""Selection of the fitters that a bank's options name."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from easylens_indexer.detection.base import ImageFitter
from easylens_indexer.detection.image.fitter import ContrastFitter
from easylens_indexer.detection.paper_fitter import PaperFitter
from easylens_indexer.detection.segmentation.fitter import SegmenterFitter
from easylens_indexer.detection.volume.fitter import VolumeFitter
from easylens_indexer.options import IndexOptions

IMAGE_FITTERS: dict[str, Callable[[IndexOptions, torch.device], ImageFitter]] = {
    "contrast": ContrastFitter,
    "paper": PaperFitter,
}


class Fitters(NamedTuple):
    """Every `Fitter` of one bank."""

    image: ImageFitter
    volume: VolumeFitter
    segmenter: SegmenterFitter


def create_fitters(options: IndexOptions, device: torch.device | str = "cpu") -> Fitters:
    """Return the fitters for `options.method`. Image rows are extracted on `device`."""
    return Fitters(IMAGE_FITTERS[options.method](options, torch.device(device)), VolumeFitter(), SegmenterFitter())
