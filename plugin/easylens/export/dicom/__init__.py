"""Findings as DICOM objects that join their study: a SEG and a TID 1500 SR."""
