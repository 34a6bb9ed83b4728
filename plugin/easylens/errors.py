"""Exceptions whose messages are written for users. The CLI prints them without a traceback."""


class EasyLensError(Exception):
    """Base class of the errors that a user can correct. The message says how."""


class InputError(EasyLensError, ValueError):
    """A scan, mask, cases file or setting is invalid."""


class MissingWindowError(InputError):
    """A scan needs a window, and none was given."""


class ModelError(EasyLensError):
    """The model is unsupported, can't be loaded, or doesn't match the bank."""


class BankError(EasyLensError):
    """The bank is missing or corrupt, has a newer format, or rejects a change."""


class BankUnavailableError(BankError):
    """The bank's server didn't respond. A later retry may succeed."""


class DicomwebError(InputError):
    """A request to a DICOMweb server failed, or its response was incomplete. A later retry may succeed."""


class ScanCancelledError(EasyLensError):
    """The caller set the scan's cancellation event."""
