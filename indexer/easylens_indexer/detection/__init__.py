"""The fitters of the detectors in `easylens.detection`."""
