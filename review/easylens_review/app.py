"""The ASGI application of the review page: its API routes and static files."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from pydantic import BeforeValidator, Field, TypeAdapter, ValidationError, validate_call
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles
from starlette.types import ASGIApp

from easylens.errors import EasyLensError, InputError
from easylens_reports.multiplanar_views import SlicePoint, sample_planes
from easylens_review import views
from easylens_review.auth_middleware import AuthMiddleware
from easylens_review.edits import Edit
from easylens_review.exporting import Exporter, ReviewExporter
from easylens_review.priors import PriorScans
from easylens_review.session import ReviewSession
from easylens_review.views import Json
from easylens_review.worklist import StaleStateError

Coordinate = Annotated[float, Field(gt=-1e6, lt=1e6)]
Span = Annotated[float, Field(ge=1, le=100_000)]
Diameter = Annotated[float, Field(ge=0, le=100_000)]
Offsets = Annotated[tuple[Coordinate, Coordinate, Coordinate], BeforeValidator(lambda text: text.split(","))]
_JSON_OBJECT = TypeAdapter(dict[str, Any])


def create_app(
    session: ReviewSession, token: str, exporter: Exporter | None = None, priors: PriorScans | None = None
) -> ASGIApp:
    """Return an application that serves every route under `/{token}/`."""
    worklist = session.worklist
    prior_scans = priors or PriorScans(worklist, {})
    review_exporter = exporter and ReviewExporter(worklist, exporter)

    def get_session(watching: int = 0) -> Json:
        worklist.active_index = min(max(watching, 0), len(worklist.entries) - 1)
        return views.build_session_view(session) | {"can_export": exporter is not None}

    def get_study(study_index: int) -> Json:
        return views.build_study_view(worklist, study_index) | {"has_prior": prior_scans.has_prior(study_index)}

    def get_reading(study_index: int) -> Json:
        return views.build_reading_view(worklist, study_index)

    def save_edit(study_index: int, revision: int, edit: Edit) -> Json:
        worklist.save_edit(study_index, revision, edit)
        return views.build_reading_view(worklist, study_index)

    def get_slice_values(study_index: int, slice_index: int) -> np.ndarray:
        """Return [rows, columns] or [rows, columns, 3] of unwindowed values. The browser applies the window."""
        study = worklist.load_study(study_index)
        if slice_index >= len(study):
            raise InputError(f"The slice index must be in [0, {len(study) - 1}], got {slice_index}.")
        return study.get_values(slice_index)

    def get_planes(
        study_index: int,
        slice: Coordinate,
        x: Coordinate,
        y: Coordinate,
        span: Span,
        offsets: Offsets,
        item_id: str = "",
    ) -> Json:
        study = worklist.load_study(study_index)
        planes = sample_planes(study, SlicePoint(slice, x, y), span, offsets)
        return views.build_planes_view(planes, views.preview_finding(worklist, study_index, item_id))

    def get_prior_planes(
        study_index: int,
        slice: Coordinate,
        x: Coordinate,
        y: Coordinate,
        span: Span,
        offsets: Offsets,
        diameter: Diameter,
    ) -> Json:
        prior, center = prior_scans.locate_point(study_index, SlicePoint(slice, x, y), diameter)
        return views.build_planes_view(sample_planes(prior, center, span, offsets), None)

    def get_measurements(study_index: int, item_id: str) -> Json:
        return views.build_measurements_view(worklist, study_index, item_id)

    def get_similar_cases(study_index: int, item_id: str) -> Json:
        return views.build_similar_cases_view(session, study_index, item_id)

    def start_staging() -> Json:
        session.start_staging()
        return {}

    def promote_version(version: int) -> Json:
        session.promote_version(version)
        return {}

    def export_accepted_lesions(study_index: int) -> Json:
        if review_exporter is None:
            raise InputError("To export, start the review with --export.")
        return {"message": review_exporter.export_study(study_index)}

    study_path = "/api/studies/{study_index:int}"
    routes = [
        _create_route("GET", "/api/session", get_session),
        _create_route("POST", "/api/stage", start_staging),
        _create_route("POST", "/api/promote", promote_version),
        _create_route("GET", study_path, get_study),
        _create_route("GET", study_path + "/reading", get_reading),
        _create_route("POST", study_path + "/edits", save_edit),
        _create_route("GET", study_path + "/slices/{slice_index:int}", get_slice_values),
        _create_route("GET", study_path + "/planes", get_planes),
        _create_route("GET", study_path + "/prior-planes", get_prior_planes),
        _create_route("GET", study_path + "/measurements/{item_id}", get_measurements),
        _create_route("GET", study_path + "/similar/{item_id}", get_similar_cases),
        _create_route("POST", study_path + "/export", export_accepted_lesions),
        Mount("/", StaticFiles(directory=Path(__file__).with_name("page"), html=True)),
    ]
    return AuthMiddleware(Starlette(routes=[Mount(f"/{token}", routes=routes)]), token)


def _create_route(method: str, path: str, handler: Callable[..., Json | np.ndarray]) -> Route:
    """Return a route that calls `handler` in a thread, with validated arguments from the path and query or body."""
    validated_handler = validate_call(handler)

    async def handle_request(request: Request) -> Response:
        try:
            is_post = request.method == "POST"
            parameters = _JSON_OBJECT.validate_json(await request.body()) if is_post else request.query_params
            arguments = {**parameters, **request.path_params}
            result = await run_in_threadpool(lambda: validated_handler(**arguments))
        except ValidationError as error:
            return _create_json_response({"error": _format_validation_error(error)}, 400)
        except (EasyLensError, OSError) as error:
            return _create_json_response({"error": str(error)}, 409 if isinstance(error, StaleStateError) else 400)
        return _create_array_response(result) if isinstance(result, np.ndarray) else _create_json_response(result)

    return Route(path, handle_request, methods=[method])


def _format_validation_error(error: ValidationError) -> str:
    details = error.errors()[0]
    if details["type"] == "value_error":
        return str(details["ctx"]["error"])
    return f"{details['loc'][-1]}: {details['msg']}." if details["loc"] else f"{details['msg']}."


def _create_array_response(values: np.ndarray) -> Response:
    """Encode `values` as int16 if that is lossless, as it is for most scans, and as float32 otherwise."""
    int16_values = np.nan_to_num(values).clip(-(2**15), 2**15 - 1).astype("<i2")
    payload = int16_values if np.array_equal(int16_values, values) else values.astype("<f4")
    headers = {"Value-Type": payload.dtype.name}
    return Response(payload.tobytes(), headers=headers, media_type="application/octet-stream")


def _create_json_response(value: Json, status_code: int = 200) -> Response:
    """Encode `value` as ASCII JSON, which also accepts a file name that isn't valid Unicode."""
    return Response(json.dumps(value), status_code, media_type="application/json")
