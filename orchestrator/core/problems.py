"""The one error type that callers see. Each API gives it its own shape."""

from __future__ import annotations


class Problem(Exception):
    """Something went wrong; the message names the cause and, where there is one, the way out."""

    def __init__(
        self,
        message: str,
        *,
        status: int = 400,
        code: str = "invalid_value",
        param: str | None = None,
        retry_after: float | None = None,
        should_retry: bool | None = None,
    ) -> None:
        super().__init__(message)
        self.message = message
        self.status = status
        self.code = code
        self.param = param
        self.retry_after = retry_after
        # False wherever sending the request again could repeat a tool.
        self.should_retry = should_retry
        self.response_id: str | None = None  # set if it got as far as being logged


def not_found(kind: str, name: str, param: str | None = None) -> Problem:
    return Problem(f"No {kind} with id {name!r}.", status=404, code="not_found", param=param)
