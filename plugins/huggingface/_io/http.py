"""HTTP reads that survive rate limits, server errors and cut connections, within a bound."""

import os
import re
from collections.abc import Callable, Mapping
from copy import copy
from functools import partial
from time import sleep
from typing import Any, TypeVar

import httpx2
from huggingface_hub import constants, get_session

from trainhooks import get_logger

from .cache import BLOCK_BYTES, Cache
from .files import EDGE_BYTES, File, connected, digest, safe_name

log = get_logger(__name__)

T = TypeVar("T")

# In seconds.
FIRST_WAIT = 0.25
LONGEST_WAIT = 8.0
TIMEOUT = 20.0
LONGEST_ASKED_WAIT = 60.0
ALL_ASKED_WAITS = 3600.0

MAX_SKIP_BYTES = 64 << 20

_OWN_CLIENT = partial(httpx2.Client, follow_redirects=True)
_TRANSIENT = (httpx2.TimeoutException, httpx2.NetworkError, httpx2.RemoteProtocolError, httpx2.ProxyError)


def retrying(action: Callable[[], T], name: str, retries: int) -> T:
    """Run `action`, again after each passing fault, and raise a plain error that gives the true cause."""
    attempt = 0
    waited = 0.0
    pause = FIRST_WAIT / 2
    while True:
        try:
            return action()
        except Exception as error:
            fault = _http_cause(error)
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
        pause = min(2 * pause, LONGEST_WAIT)
        asked = _asked_wait(response)
        if asked and waited < ALL_ASKED_WAITS:
            log.warning("the server asks to wait", file=name, cause=cause, wait_s=asked)
            waited += asked
            sleep(asked)
            continue
        if attempt == retries:
            raise ConnectionError(f"Cannot read {name} after {attempt + 1} attempts: {cause}")
        attempt += 1
        log.warning("read failed; trying again", file=name, cause=cause, attempt=attempt, wait_s=pause)
        sleep(pause)


def _http_cause(error: BaseException | None) -> BaseException | None:
    # Each major version of the Hub's library has another HTTP client. All put the response on the error.
    has_response = hasattr(getattr(error, "response", None), "status_code")
    if error is None or has_response or isinstance(error, httpx2.HTTPError):
        return error
    return _http_cause(error.__cause__)


def _describe(response: Any) -> str:
    status = response.status_code
    hints = {
        "RepoNotFound": "the repository does not exist, or the token is missing or gives no access to it",
        "GatedRepo": "the repository is gated: ask for access on its page, and pass your token",
        "RevisionNotFound": "the repository has no such revision",
    }
    hint = hints.get(response.headers.get("X-Error-Code")) or (
        "check the token" if status in (401, 403) else None
    )
    return f"HTTP {status} {httpx2.codes.get_reason_phrase(status)}" + (f"; {hint}" if hint else "")


def _asked_wait(response: Any) -> float:
    headers = {} if response is None or response.status_code not in (429, 503) else response.headers
    asked = re.fullmatch(r"(\d+)", headers.get("Retry-After", ""))
    asked = asked or re.search(r"\br=0;\s*t=(\d+)", headers.get("RateLimit", ""))
    # A longer wait is taken in parts: the server then announces what is left of it.
    return min(float(asked[1]), LONGEST_ASKED_WAIT) if asked else 0.0


def _client(url: str) -> httpx2.Client:
    """The Hub library's client, which the user may have set up for a proxy, where that one will do."""
    if constants.HF_HUB_OFFLINE and url.startswith(f"{constants.ENDPOINT}/"):
        raise ConnectionError(
            f"Cannot read {safe_name(url)}: HF_HUB_OFFLINE is set. Unset it to use the Hub."
        )
    shared = None if constants.HF_HUB_OFFLINE else get_session()
    return shared if isinstance(shared, httpx2.Client) else connected(_OWN_CLIENT, os.getpid())


def get_json(url: str, headers: Mapping[str, str]) -> Any:
    return _client(url).get(url, headers=dict(headers), timeout=TIMEOUT).raise_for_status().json()


class HttpFile(File):
    def __init__(
        self, url: str, headers: Mapping[str, str], retries: int, name: str, size: int | None = None
    ) -> None:
        super().__init__(name, size)
        self._url = url
        self._headers = headers
        self._retries = retries

    def _request(self, span: str) -> Any:
        headers = {**self._headers, "Range": f"bytes={span}", "Accept-Encoding": "identity"}
        return _client(self._url).stream("GET", self._url, headers=headers, timeout=TIMEOUT)

    def _measure(self) -> int:
        # Not HEAD: a signed URL is good for one method only.
        size, _ = retrying(lambda: self._probe("0-0"), self.name, self._retries)
        return size

    def _probe(self, span: str) -> tuple[int, bytes]:
        """The file's size, and these bytes unless the server ignores ranges."""
        with self._request(span) as response:
            if response.status_code == 416:
                return 0, b""
            size = _whole_size(response.raise_for_status())
            if size is None:
                raise OSError(f"The server does not give the size of {self.name}. Download the file first.")
            return size, response.read() if response.status_code == 206 else b""

    def _read(self, start: int, stop: int) -> tuple[bytes, object]:
        parts: list[bytes] = []
        stamps = []

        def fetch_rest() -> None:
            at = start + sum(map(len, parts))
            with self._request(f"{at}-{stop - 1}") as response:
                self._check_size(_whole_size(response.raise_for_status()) or self.size)
                stamps.append(response.headers.get("ETag") or response.headers.get("Last-Modified"))
                skip = 0 if response.status_code == 206 else at
                if skip > MAX_SKIP_BYTES:
                    raise OSError(f"The server of {self.name} ignores byte ranges. Download the file first.")
                for part in response.iter_raw():
                    parts.append(part[skip : skip + stop - at])
                    skip = max(skip - len(part), 0)
                    at += len(parts[-1])
                    if at == stop and response.status_code != 206:
                        break
            if at < stop:
                raise httpx2.ReadError("the connection closed before the last byte")

        retrying(fetch_rest, self.name, self._retries)
        return b"".join(parts), stamps[-1]


class PinnedFile(HttpFile):
    """A file at one commit on the Hub. It cannot change, so what one process learns of it serves all."""

    notes: Cache

    @property
    def key(self) -> str:
        return digest(self._url)

    def _check_stamp(self, stamp: object) -> None:
        pass

    def for_scanning(self) -> File:
        twin = copy(self)
        twin.cache = self.notes
        return twin

    def tail(self) -> bytes:
        if self.cache is not None and self._size is not None and self._size <= BLOCK_BYTES:
            return self.fetch(max(self._size - EDGE_BYTES, 0), self._size)  # and the rest with it
        noted = self.notes.once(digest(self.key, "end"), self._size_and_tail)
        self._size = int.from_bytes(noted[:8])
        return noted[8:]

    def _size_and_tail(self) -> bytes:
        """In one request, since the Hub counts them."""
        size, tail = retrying(lambda: self._probe(f"-{EDGE_BYTES}"), self.name, self._retries)
        self._size = size or self._size  # some servers refuse a range that is longer than the file
        return self.size.to_bytes(8) + (tail or super().tail())


def _whole_size(response: Any) -> int | None:
    header = "Content-Range" if response.status_code == 206 else "Content-Length"
    size = response.headers.get(header, "").rpartition("/")[2]
    return int(size) if size.isdigit() else None
