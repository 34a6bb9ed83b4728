"""The error that a route turns into an HTTP response."""

from http import HTTPStatus

from starlette.responses import JSONResponse


class ServiceError(Exception):
    def __init__(self, status: HTTPStatus, message: str, headers: dict[str, str] | None = None) -> None:
        super().__init__(message)
        self.status, self.headers = status, headers

    def build_response(self) -> JSONResponse:
        """Return the error in the shape that OpenAI clients parse."""
        return JSONResponse({"error": {"message": str(self), "code": self.status.value}}, self.status, self.headers)
