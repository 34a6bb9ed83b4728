"""Small synthetic DICOM CT series, with the spots that the tiny banks detect."""

import numpy as np
from pydicom import Dataset
from pydicom.dataset import FileMetaDataset
from pydicom.uid import CTImageStorage, ExplicitVRLittleEndian, generate_uid

from spots import spot_image

WINDOW = "-100:155"  # reproduces the pixels of `spot_image`
SPOT_POSITIONS_BY_SLICE = {2: (0.28, 0.72), 3: (0.28, 0.72), 4: (0.28, 0.72), 10: (0.72, 0.22)}
LONG_LESION_CENTER_MM = (-6.8, 4.3, 106.0)  # in LPS; slices 2 to 4
SHORT_LESION_CENTER_MM = (14.3, -19.7, 120.0)  # in LPS; slice 10


def write_series(directory, seed=7, patient_id="Secret-id"):
    """Write 12 slices of 96x96 pixels of 0.5 mm, 2 mm apart. Slice `i` has the instance number `100 - i`."""
    directory.mkdir(parents=True)
    uids = {name: generate_uid() for name in ("StudyInstanceUID", "SeriesInstanceUID", "FrameOfReferenceUID")}
    for index in range(12):
        position = SPOT_POSITIONS_BY_SLICE.get(index)
        image, _ = spot_image([seed, index], spots=[position] if position else [])
        dataset = Dataset()
        dataset.file_meta = FileMetaDataset()
        dataset.file_meta.TransferSyntaxUID = ExplicitVRLittleEndian
        dataset.update(uids | {"PatientID": patient_id, "SOPClassUID": CTImageStorage, "Modality": "CT"})
        dataset.update({"ImageOrientationPatient": [1, 0, 0, 0, 1, 0], "PixelSpacing": [0.5, 0.5]})
        dataset.update({"ImagePositionPatient": [-20, -30, 100 + 2 * index], "InstanceNumber": 100 - index})
        dataset.set_pixel_data(np.asarray(image.convert("L")).astype(np.int16) - 100, "MONOCHROME2", 16)
        dataset.save_as(directory / f"{index}.dcm", enforce_file_format=True)
    return directory
