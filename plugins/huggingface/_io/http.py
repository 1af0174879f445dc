"""HTTP reads that survive rate limits, server errors and cut connections, within a bound."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping
from time import sleep
from typing import Any, TypeVar

import httpx2
from huggingface_hub import get_session

from trainhooks import get_logger

from .files import File, safe_name

log = get_logger(__name__)

T = TypeVar("T")

FIRST_WAIT, LONGEST_WAIT, LONGEST_ASKED_WAIT, TIMEOUT = 0.25, 8.0, 60.0, 20.0
MAX_SKIP_BYTES = 64 << 20

_TRANSIENT = (httpx2.TimeoutException, httpx2.NetworkError, httpx2.RemoteProtocolError, httpx2.ProxyError)


def retrying(action: Callable[[], T], name: str, retries: int) -> T:
    """Run `action`, again after each passing fault, and raise a plain error that gives the true cause."""
    attempt = 0
    while True:
        try:
            return action()
        except Exception as error:
            fault = next((one for one in _causes(error) if isinstance(one, httpx2.HTTPError)), None)
            if fault is None:
                raise
        # Raised outside the handler: the client's own error shows the whole URL, and does not pickle.
        response = getattr(fault, "response", None)
        status = None if response is None else response.status_code
        # A malformed header is quoted in the client's message, and may be a secret.
        detail = "a malformed request" if isinstance(fault, httpx2.LocalProtocolError) else fault
        cause = f"{type(fault).__name__}: {detail}" if status is None else _describe(response)
        if not (isinstance(fault, _TRANSIENT) or status in (408, 429) or (status or 0) >= 500):
            kinds = {401: PermissionError, 403: PermissionError, 404: FileNotFoundError}
            raise kinds.get(status or 0, OSError)(f"Cannot read {name}: {cause}")
        if attempt == retries:
            raise ConnectionError(f"Cannot read {name} after {attempt + 1} attempts: {cause}")
        wait = max(min(FIRST_WAIT * 2**attempt, LONGEST_WAIT), _asked_wait(response))
        attempt += 1
        log.warning("read failed; trying again", file=name, cause=cause, attempt=attempt, wait_s=wait)
        sleep(wait)


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def _describe(response: Any) -> str:
    status = response.status_code
    code = response.headers.get("X-Error-Code")
    hints = {
        "RepoNotFound": "the repository does not exist, or the token is missing or gives no access to it",
        "GatedRepo": "the repository is gated: ask for access on its page, and pass your token",
        "RevisionNotFound": "the repository has no such revision",
    }
    hint = hints.get(code) or ("check the token" if status in (401, 403) else None)
    return f"HTTP {status} {response.reason_phrase}" + (f"; {hint}" if hint else "")


def _asked_wait(response: Any) -> float:
    headers = {} if response is None or response.status_code not in (429, 503) else response.headers
    asked = re.fullmatch(r"(\d+)", headers.get("Retry-After", ""))
    asked = asked or re.search(r"\br=0;\s*t=(\d+)", headers.get("RateLimit", ""))
    return min(float(asked[1]), LONGEST_ASKED_WAIT) if asked else 0.0


def get_json(url: str, headers: Mapping[str, str], name: str, retries: int) -> Any:
    def get() -> Any:
        return get_session().get(url, headers=dict(headers), timeout=TIMEOUT).raise_for_status().json()

    return retrying(get, name, retries)


class HttpFile(File):
    def __init__(self, url: str, headers: Mapping[str, str], retries: int, name: str | None = None) -> None:
        self.name = name or safe_name(url)
        self._url, self._headers, self._retries = url, headers, retries

    def _request(self, start: int, stop: int) -> Any:
        headers = {**self._headers, "Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}
        return get_session().stream("GET", self._url, headers=headers, timeout=TIMEOUT)

    def _measure(self) -> int:
        def measure() -> int:
            # Not HEAD: a signed URL is good for one method only.
            with self._request(0, 1) as response:
                if response.status_code == 416:
                    return 0
                size = _whole_size(response.raise_for_status())
                if response.status_code == 206:
                    response.read()  # which frees the connection for the next request
            if size is None:
                raise OSError(f"The server does not give the size of {self.name}. Download the file first.")
            return size

        return retrying(measure, self.name, self._retries)

    def fetch(self, start: int, stop: int) -> bytes:
        parts: list[bytes] = []

        def fetch_rest() -> None:
            at = start + sum(map(len, parts))
            with self._request(at, stop) as response:
                self.check_size(_whole_size(response.raise_for_status()) or self.size)
                skip = 0 if response.status_code == 206 else at
                if skip > MAX_SKIP_BYTES:
                    raise OSError(f"The server of {self.name} ignores byte ranges. Download the file first.")
                for part in response.iter_raw():
                    parts.append(part[skip : skip + stop - at])
                    skip, at = max(skip - len(part), 0), at + len(parts[-1])
                    if at == stop and response.status_code != 206:
                        break
            if at < stop:
                raise httpx2.ReadError("the connection closed before the last byte")

        retrying(fetch_rest, self.name, self._retries)
        return b"".join(parts)


def _whole_size(response: Any) -> int | None:
    header = "Content-Range" if response.status_code == 206 else "Content-Length"
    size = response.headers.get(header, "").rpartition("/")[2]
    return int(size) if size.isdigit() else None
