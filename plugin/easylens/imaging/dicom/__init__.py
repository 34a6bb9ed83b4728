"""DICOM headers, pixel data, masks and DICOMweb."""
