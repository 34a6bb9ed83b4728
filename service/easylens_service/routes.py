"""The study routes."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing
from datetime import datetime
from http import HTTPStatus
from pathlib import Path
from typing import Annotated, Any

from anyio import to_thread
from fastapi import APIRouter, Depends, Query, Request, Response
from fastapi import Path as PathParameter
from fastapi.exceptions import RequestValidationError
from fastapi.responses import FileResponse, JSONResponse
from fastapi.security import HTTPBearer
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from easylens.errors import InputError
from easylens.imaging import normalize_window
from easylens.imaging.dicom.web_search import UID_PATTERN
from easylens.results.schema import StudyRecord
from easylens_service import uploads
from easylens_service.errors import ServiceError
from easylens_service.job_queue import JobEntry
from easylens_service.jobs import RESULT_FILE_NAME, Job, JobError, JobOptions, JobState
from easylens_service.questions import QuestionRequest, answer_study_question, connect_model
from easylens_service.runner import StudyService
from easylens_service.stored_scans import StoredSeries
from easylens_service.stow import StowReceiver

MAX_WAIT_SECONDS = 3600
MAX_JSON_BYTES = 4_000_000
NO_MODEL_MESSAGE = "This node runs with --scan-only, so it has no language model to ask."
_FILE_NAME_PATTERN = r"^(seg\.dcm|sr\.dcm|mask(-[0-9]{1,4})?\.(nii\.gz|png)|findings\.(csv|mrk\.json)|report\.html)$"
_MEDIA_TYPES = {".dcm": "application/dicom", ".gz": "application/gzip"}
_BINARY_SCHEMA = {"schema": {"type": "string", "format": "binary"}}

Uid = Annotated[str, Field(pattern=f"^{UID_PATTERN}$")]
WaitSeconds = Annotated[float, Field(ge=0, le=MAX_WAIT_SECONDS, description="Seconds to wait for the job to finish.")]


class SubmitParameters(JobOptions):
    wait: WaitSeconds = 0


class DicomwebReference(BaseModel):
    """A study or a series on the node's DICOMweb server."""

    model_config = ConfigDict(extra="forbid")

    study_uid: Uid
    series_uid: Uid | None = None


class JobSummary(BaseModel):
    id: str
    state: JobState
    progress: Annotated[float, Field(description="The fraction of the current series that has been scanned.")]
    created_at: datetime
    expires_at: datetime | None
    error: JobError | None


class JobResponse(JobSummary):
    result: StudyRecord | None


async def _get_service(request: Request) -> StudyService:
    return request.app.state.service


Service = Annotated[StudyService, Depends(_get_service)]
# `HTTPBearer` only declares the key in the OpenAPI document. app.py checks it, before any body is read.
router = APIRouter(prefix="/v1", tags=["studies"], dependencies=[Depends(HTTPBearer(auto_error=False))])


def _describe_body(content: dict[str, Any]) -> dict[str, Any]:
    return {"requestBody": {"required": True, "content": content}}


@router.post(
    "/studies",
    responses={202: {"model": JobResponse, "description": "The job isn't finished."}},
    openapi_extra=_describe_body(
        {
            "application/octet-stream": _BINARY_SCHEMA,
            "application/json": {"schema": DicomwebReference.model_json_schema()},
        }
    ),
)
async def submit_study(
    request: Request, response: Response, service: Service, parameters: Annotated[SubmitParameters, Query()]
) -> JobResponse:
    """Scan a zip of DICOM, one volume or image file, or a study on the node's DICOMweb server."""
    options = JobOptions(**parameters.model_dump(exclude={"wait"}))
    if options.window:
        normalize_window(options.window)
    if options.prior and (prior_state := service.queue.get_entry(options.prior).job.state) != "succeeded":
        raise ServiceError(HTTPStatus.CONFLICT, f"The prior job has no result: its state is {prior_state}.")
    async with _stage_upload(request, service, is_forwarded=False) as directory:
        if request.headers.get("content-type", "").lower().startswith("application/json"):
            job = Job(origin="dicomweb", options=options, **dict(await _read_reference(request, service)))
        else:
            upload_name = await uploads.store_upload(request, directory, service.config.max_upload_bytes)
            job = Job(origin="upload", options=options, upload_name=upload_name)
        entry = await asyncio.to_thread(service.queue.submit_job, job, directory)
    job_response = await _wait_for_job(service, entry, parameters.wait)
    response.status_code = HTTPStatus.OK if job_response.expires_at else HTTPStatus.ACCEPTED
    response.headers["Location"] = f"/v1/studies/{job.id}"
    return job_response


@router.get("/studies")
async def list_jobs(service: Service, study_uid: Uid | None = None) -> list[JobSummary]:
    """List the jobs, oldest first. `study_uid` selects those that were forwarded or requested with that UID."""
    return [_summarize_job(service, job) for job in service.queue.list_jobs() if study_uid in (None, job.study_uid)]


@router.get("/studies/{job_id}")
async def get_job(job_id: str, service: Service, wait: Annotated[WaitSeconds, Query()] = 0) -> JobResponse:
    """Get a job's state, and then its result or its error."""
    return await _wait_for_job(service, service.queue.get_entry(job_id), wait)


@router.delete("/studies/{job_id}", status_code=HTTPStatus.NO_CONTENT)
async def delete_job(job_id: str, service: Service) -> None:
    """Cancel a job, and erase its data."""
    await asyncio.to_thread(service.queue.delete_job, job_id)


@router.get("/studies/{job_id}/{file_name}", response_class=FileResponse)
async def get_file(
    request: Request,
    job_id: str,
    file_name: Annotated[str, PathParameter(pattern=_FILE_NAME_PATTERN)],
    service: Service,
    series: int | None = None,
) -> FileResponse:
    """Get seg.dcm, sr.dcm, mask.nii.gz, mask.png, findings.csv, findings.mrk.json or report.html."""
    path = await to_thread.run_sync(
        lambda: StoredSeries(service, job_id, series).get_file(file_name), limiter=request.app.state.slow_limiter
    )
    return FileResponse(path, media_type=_MEDIA_TYPES.get(path.suffix), filename=file_name)


@router.post("/studies/{job_id}/questions")
async def ask_question(request: Request, job_id: str, question: QuestionRequest, service: Service) -> dict[str, Any]:
    """Get a checked answer, with the keys of `ask --json`."""
    if request.app.state.model_app is None:
        raise ServiceError(HTTPStatus.NOT_IMPLEMENTED, NO_MODEL_MESSAGE)

    def generate_record() -> dict[str, Any]:
        series = StoredSeries(service, job_id, question.series)
        with connect_model(request.app.state.model_app, request.headers.get("authorization", "")) as model:
            return answer_study_question(model, series, job_id, question, service.config.is_cue_allowed)

    return await to_thread.run_sync(generate_record, limiter=request.app.state.slow_limiter)


@router.post("/dicom-web/studies", openapi_extra=_describe_body({"multipart/related": _BINARY_SCHEMA}))
@router.post("/dicom-web/studies/{study_uid}", openapi_extra=_describe_body({"multipart/related": _BINARY_SCHEMA}))
async def store_instances(request: Request, service: Service) -> JSONResponse:
    """STOW-RS. Each series becomes a job, which is queued once no instance has come for the settle time."""
    content_type, study_uid = request.headers.get("content-type", ""), request.path_params.get("study_uid")
    async with _stage_upload(request, service, is_forwarded=True) as directory:
        with closing(StowReceiver(content_type, directory, study_uid)) as receiver:
            async for block in uploads.iterate_body(request, service.config.max_upload_bytes):
                await asyncio.to_thread(receiver.write, block)
        receiver.check_complete()
        await asyncio.to_thread(service.queue.add_instances, receiver.files_by_series)
    return JSONResponse(*receiver.build_response(), media_type="application/dicom+json")


@asynccontextmanager
async def _stage_upload(request: Request, service: StudyService, is_forwarded: bool) -> AsyncIterator[Path]:
    uploads.check_declared_size(request, service.config.max_upload_bytes, service.queue.store.directory)
    directory = await asyncio.to_thread(service.queue.reserve_upload, is_forwarded)
    try:
        yield directory
    finally:
        await asyncio.to_thread(service.queue.release_upload, directory)


async def _read_reference(request: Request, service: StudyService) -> DicomwebReference:
    if not service.config.dicomweb_url:
        raise InputError("This node has no DICOMweb server. Upload the study, or start the node with --dicomweb.")
    try:
        return DicomwebReference.model_validate_json(await uploads.read_body(request, MAX_JSON_BYTES))
    except ValidationError as error:
        raise RequestValidationError(error.errors()) from None


async def _wait_for_job(service: StudyService, entry: JobEntry, wait_seconds: float) -> JobResponse:
    if wait_seconds:
        await asyncio.wait([asyncio.wrap_future(entry.completion)], timeout=wait_seconds)
    job = service.queue.get_entry(entry.job.id).job
    result_path = service.queue.store.get_job_directory(job.id) / RESULT_FILE_NAME
    result = None
    if job.is_finished and result_path.exists():
        result = StudyRecord.model_validate_json(await asyncio.to_thread(result_path.read_bytes))
    return JobResponse(**dict(_summarize_job(service, job)), result=result)


def _summarize_job(service: StudyService, job: Job) -> JobSummary:
    return JobSummary(**dict(job), expires_at=service.queue.get_expiry_time(job))
