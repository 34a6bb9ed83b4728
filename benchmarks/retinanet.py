"""One pass of MONAI's 3-D RetinaNet over a CT study, with its lung nodule bundle's settings and random weights."""

import sys

import numpy as np
import torch
from monai.apps.detection.networks.retinanet_network import RetinaNet, resnet_fpn_feature_extractor
from monai.inferers import sliding_window_inference
from monai.networks.nets import resnet50
from torch import Tensor
from torch.nn import functional

from easylens import read_study

VOXEL_MM, SLIDING_WINDOW_SHAPE, SIZE_DIVISOR = np.array([0.703125, 0.703125, 1.25]), (512, 512, 192), (16, 16, 8)


@torch.inference_mode()
def main(path: str) -> None:
    """Run the network. Boxes aren't decoded and a short study isn't padded to a whole window; both favor RetinaNet."""
    study = read_study(path, "lung")
    assert study.extent_mm is not None
    shape = (np.array(study.extent_mm[::-1]) / VOXEL_MM / SIZE_DIVISOR).round().astype(int) * SIZE_DIVISOR
    hounsfield_units = torch.from_numpy(study.get_values(slice(None))).permute(2, 1, 0)[None, None]
    volume = (
        functional.interpolate(hounsfield_units, shape.tolist(), mode="trilinear").clamp(-1024, 300) + 1024
    ) / 1324
    backbone = resnet50(spatial_dims=3, n_input_channels=1, conv1_t_stride=(2, 2, 1), conv1_t_size=(7, 7, 7))
    network = RetinaNet(3, 1, 3, resnet_fpn_feature_extractor(backbone, 3, returned_layers=(1, 2)), SIZE_DIVISOR).eval()

    def classify_window(window: Tensor) -> Tensor:
        finest_level_logits: Tensor = network(window)["classification"][0]
        return finest_level_logits

    sliding_window_inference(volume, np.minimum(SLIDING_WINDOW_SHAPE, shape).tolist(), 1, classify_window, overlap=0.25)


if __name__ == "__main__":
    main(sys.argv[1])
