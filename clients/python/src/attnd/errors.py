"""One exception for each of the daemon's error codes."""

from __future__ import annotations

import json
from collections.abc import Iterable
from typing import Any, ClassVar


class AttndError(Exception):
    """A failed call. A code that this client does not know yet arrives as this class itself."""

    code: str = "unknown"
    may_have_taken_effect: bool = False
    """Whether the daemon may have done what was asked, since a reply was lost or came from a proxy."""
    _by_code: ClassVar[dict[str, type[AttndError]]] = {}

    def __init__(self, message: str, status: int = 0, seq_ids: Iterable[int] = ()) -> None:
        super().__init__(message)
        self.status = status
        """The HTTP status; 0 if no reply came."""
        self.seq_ids = list(seq_ids)
        """The sequences that caused the refusal. The request can be sent again without them."""
        self.details: dict[str, Any] = {}
        """Every field of the daemon's reply."""

    def __init_subclass__(cls, code: str | None = None) -> None:
        if code is not None:
            cls.code = code
            AttndError._by_code[code] = cls


class InvalidArgument(AttndError, ValueError, code="invalid_argument"):
    """A field, shape or type is wrong."""


class Unauthenticated(AttndError, code="unauthenticated"):
    """The API key is missing or wrong."""


class Forbidden(AttndError, code="forbidden"):
    """The daemon's flags do not allow this."""


class NotFound(AttndError, LookupError, code="not_found"):
    """There is no such cache, tensor, region or route."""


class SequenceNotFound(NotFound, code="sequence_not_found"):
    """The cache has no such sequence."""


class MethodNotAllowed(AttndError, code="method_not_allowed"):
    """The route does not take this HTTP method."""


class RequestTimeout(AttndError, code="request_timeout"):
    """The request was sent too slowly."""


class TooLarge(AttndError, code="too_large"):
    """The request or its reply is over a limit."""


class Conflict(AttndError, code="conflict"):
    """The request contradicts what the daemon holds."""


class ContextGap(Conflict, code="context_gap"):
    """A position lies beyond the sequence's length: send the missing context first."""


class Fenced(Conflict, code="fenced"):
    """Another frontend has claimed the sequence."""


class Leased(Conflict, code="leased"):
    """A frontend holds a lease on the sequence."""


class NotMapped(Conflict, code="not_mapped"):
    """This connection has not mapped the cache since it was created."""


class StaleStep(Conflict, code="stale_step"):
    """The sequence has had a later write."""


class AlreadyExists(Conflict, code="already_exists"):
    """The name or id is taken."""


class DeviceError(AttndError, code="device_error"):
    """The GPU failed."""


class StorageError(AttndError, code="io_error"):
    """The daemon could not use its disk."""


class Overloaded(AttndError, code="overloaded"):
    """The daemon stayed too busy through every retry, or is shutting down."""


class DeadlineExceeded(AttndError, code="deadline_exceeded"):
    """The request had not started within `timeout_us`, and had no effect."""


class OutOfPages(AttndError, code="out_of_pages"):
    """The cache is full."""

    @property
    def pages_needed(self) -> int | None:
        """How many more pages the request needed. None if the daemon did not say."""
        return self.details.get("pages_needed")

    @property
    def free_pages(self) -> int | None:
        """How many the cache had free. None if the daemon did not say."""
        return self.details.get("free_pages")


class OutOfMemory(AttndError, code="out_of_memory"):
    """The device's memory is used up."""


class ConnectionLost(AttndError, ConnectionError, code="connection_lost"):
    """No reply came. The request took effect wholly or not at all."""


def error_from_reply(status: int, body: bytes | bytearray) -> AttndError:
    """The exception for a reply other than 200, which may be a proxy's and not JSON."""
    try:
        fields = json.loads(body)
        message, code = str(fields["error"]), str(fields["code"])
        seq_ids = [int(seq_id) for seq_id in fields.get("seq_ids", ())]
    except (ValueError, TypeError, KeyError):
        kind = Overloaded if status == 503 else AttndError
        error = kind(f"HTTP {status}: {bytes(body[:200]).decode(errors='replace').strip()}", status)
        error.may_have_taken_effect = status >= 500 and status != 503
        return error
    error = AttndError._by_code.get(code, AttndError)(message, status, seq_ids)
    error.code, error.details = code, fields
    return error
