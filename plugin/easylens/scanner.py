"""Scanning study after study with one loaded encoder. The command line, the service and review share this."""

from collections.abc import Callable
from pathlib import Path
from threading import Event

from easylens.backbones.encoder import Encoder
from easylens.bank.schema import Recipe
from easylens.errors import ScanCancelledError
from easylens.imaging import Study, read_study
from easylens.lens import Lens
from easylens.loading import ModelSource
from easylens.results.study_scan import StudyScan
from easylens.scan_options import ScanOptions
from easylens.studies import scan_study


class StudyScanner:
    """Reads and scans studies, on any version of a bank. For one thread at a time.

    Args:
        model_source: Where the bank's model is. None loads the one that the bank names.
        options: How to read and scan each study. It may be replaced between studies.
    """

    def __init__(self, model_source: ModelSource | None, options: ScanOptions) -> None:
        self._model_source = model_source
        self.options = options
        self._loaded: tuple[Recipe, Encoder] | None = None

    def load_encoder(self, lens: Lens) -> Encoder:
        """Return the encoder for the lens's version. It is loaded on first use, and again after a rebuild."""
        recipe = lens.description.recipe
        if self._loaded is None or self._loaded[0] != recipe:
            self._loaded = recipe, lens.encoder(self._model_source)
        return self._loaded[1]

    def resolve_window(self, lens: Lens) -> str | None:
        return lens.description.recipe.resolve_window(self.options.window)

    def read_study(self, lens: Lens, source: str | Path, series: str | None = None) -> Study:
        """Read a path or a DICOMweb URL with the bank's window. `series` overrides that of the options."""
        return read_study(source, self.resolve_window(lens), series=series or self.options.series)

    def scan_study(
        self,
        lens: Lens,
        study: Study,
        progress: Callable[[int, int], None] | None = None,
        cancellation: Event | None = None,
    ) -> StudyScan:
        """Scan a study on the lens's current version.

        Args:
            lens: The bank and its settings.
            study: From `read_study`.
            progress: Called with the number of slices done and their total.
            cancellation: Once it is set, the scan raises `ScanCancelledError` at its next progress report.
        """

        def report_progress(done: int, total: int) -> None:
            if cancellation and cancellation.is_set():
                raise ScanCancelledError("The scan was cancelled.")
            if progress:
                progress(done, total)

        lens, options = lens.held(), self.options
        return scan_study(
            lens,
            study,
            self.load_encoder(lens),
            study_size=options.study_size,
            candidates=options.candidates,
            similar=options.similar,
            progress=report_progress,
        )
