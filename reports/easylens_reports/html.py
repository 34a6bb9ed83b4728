"""Self-contained HTML pages. Templates extend base.html, and every value is escaped."""

from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from easylens.private_files import write_private_file
from easylens_reports import overlays

_environment = Environment(
    loader=PackageLoader("easylens_reports"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_environment.globals["legend_colors"] = {
    "finding": overlays.FINDING_COLOR,
    "long axis": overlays.AXIS_COLOR,
    "patches whose tokens the lens rewrites": overlays.REWRITTEN_COLOR,
    "reference mask": overlays.MASK_COLOR,
    "top-scoring patch, if there is no finding": overlays.PEAK_COLOR,
}


def write_page(path: Path, template_name: str, **context: Any) -> None:
    """Render a template to `path`, which other users can't read. `context` must include `title`."""
    page = _environment.get_template(template_name).render(context)
    with write_private_file(path) as temporary_path:
        temporary_path.write_text(page, encoding="utf-8", errors="replace")
