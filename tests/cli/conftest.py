import json
import shutil
from typing import NamedTuple

import nibabel
import numpy as np
import pytest
from PIL import Image
from pydicom import Dataset
from pydicom.dataset import FileMetaDataset
from pydicom.uid import CTImageStorage, ExplicitVRLittleEndian

from easylens_cli import scanning
from easylens_cli.main import main
from spots import spot_image

SPOTS = {2: (0.28, 0.72), 3: (0.28, 0.72), 4: (0.28, 0.72), 10: (0.72, 0.22)}  # by slice
ORIGIN, SPACING = np.array([-20.0, -30.0, 100.0]), np.array([0.5, 0.5, 2.0])


class CommandResult(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def lines(self):
        return [json.loads(line) for line in self.out.splitlines()]

    @property
    def json(self):
        return json.loads(self.out)


@pytest.fixture
def run_cli(capsys, monkeypatch, tmp_path):
    """Return a function that runs a command in this process, in an empty directory, and checks its exit code."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("EASYLENS_BANK", raising=False)
    monkeypatch.setattr(scanning, "WorkerProcess", scanning.InProcessWorker)  # a child would import torch again

    def run_command(*arguments, code=0):
        capsys.readouterr()
        with pytest.raises(SystemExit) as exit_info:
            main([str(argument) for argument in arguments])
        result = CommandResult(exit_info.value.code, *capsys.readouterr())
        assert result.code == code, result.err
        return result

    return run_command


@pytest.fixture
def bank(tiny_bank, tmp_path):
    return shutil.copytree(tiny_bank(), tmp_path / "bank")


@pytest.fixture
def images(tmp_path):
    """Write spot.png with a spot at (27, 69), its mask.png, and clear.png without a spot."""
    image, mask = spot_image(901, spots=[SPOTS[2]])
    image.save(tmp_path / "spot.png")
    Image.fromarray(mask).save(tmp_path / "mask.png")
    spot_image(902)[0].save(tmp_path / "clear.png")


@pytest.fixture
def series_window_option(tmp_path):
    """Write a 12-slice CT as ct/ and ct.nii.gz. Return the --window option that gives the pixels of `spot_image`."""
    slices = [
        spot_image([7, slice_index], spots=[SPOTS[slice_index]] if slice_index in SPOTS else [])[0].convert("L")
        for slice_index in range(12)
    ]
    values = np.stack(slices).astype(np.int16) - 100
    affine = np.diag([-1.0, -1, 1, 1]) @ nibabel.affines.from_matvec(np.diag(SPACING), ORIGIN)
    nibabel.save(nibabel.Nifti1Image(values.T, affine), tmp_path / "ct.nii.gz")
    (tmp_path / "ct").mkdir()
    for slice_index, pixels in enumerate(values):
        dataset = Dataset()
        dataset.file_meta = FileMetaDataset()
        dataset.file_meta.TransferSyntaxUID = ExplicitVRLittleEndian
        dataset.update({"PatientName": "Secret^Name", "PatientID": "Secret-id", "SeriesDescription": "Secret"})
        dataset.update({"SOPClassUID": CTImageStorage, "Modality": "CT", "SeriesInstanceUID": "1.2.987654321"})
        dataset.update({"ImageOrientationPatient": [1, 0, 0, 0, 1, 0], "PixelSpacing": list(SPACING[:2])})
        dataset.ImagePositionPatient = list(ORIGIN + SPACING * (0, 0, slice_index))
        dataset.set_pixel_data(pixels, "MONOCHROME2", 16)
        dataset.save_as(tmp_path / "ct" / f"{99 - slice_index}.dcm", enforce_file_format=True)
    return "--window=-100:155"
