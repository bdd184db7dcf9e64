"""The job API over a gateway's HTTP, for a caller on another machine."""

import contextlib
import ssl
from collections.abc import AsyncGenerator, AsyncIterator
from typing import Any
from urllib.parse import quote

import httpx2
import msgspec

from midspan.shared.clients.transport import encoded
from midspan.shared.protocol import jobs
from midspan.shared.protocol.addresses import gateway_url, http_path
from midspan.shared.protocol.errors import MidspanError
from midspan.shared.protocol.jobs import Reply

SILENCE_SECONDS = 20.0
"""A gateway that is at work sends a keep-alive every few seconds."""
EVENTS = "text/event-stream"


class _Refusal(msgspec.Struct):
    error: jobs.Failure


class HttpTransport:
    def __init__(self, url: str, api_key: str | None, allow_plain_http: bool) -> None:
        self._url = gateway_url(url, allow_plain_http)
        self._headers = {"accept": EVENTS, "content-type": "application/json"}
        if api_key:
            if not (api_key.isascii() and api_key.isprintable()):
                raise MidspanError("the API key has a character that no key has, such as a curly quote", "unauthorized")
            self._headers["authorization"] = f"Bearer {api_key.strip()}"
        self._http: httpx2.AsyncClient | None = None

    def _client(self) -> httpx2.AsyncClient:
        # A proxy from the environment would read what is sent to loopback in clear.
        self._http = self._http or httpx2.AsyncClient(
            headers=self._headers,
            timeout=SILENCE_SECONDS,
            limits=httpx2.Limits(max_connections=None),
            trust_env=self._url.startswith("https:"),
        )
        return self._http

    async def close(self) -> None:
        http = self._http
        self._http = None
        if http:
            await http.aclose()

    async def ask(self, subject: str, body: dict[str, Any]) -> bytes:
        events = [event async for event in self._events(subject, body, {})]
        if not events:
            raise self._broken_off()
        return events[0]

    async def replies(self, request: dict[str, Any]) -> AsyncGenerator[Reply, None]:
        headers = {}
        if traceparent := request.pop("traceparent", None):
            headers["traceparent"] = quote(str(traceparent).strip(), errors="replace")
        async with contextlib.aclosing(self._events(jobs.GENERATE, request, headers)) as events:
            async for event in events:
                reply = msgspec.json.decode(event, type=Reply)
                if reply.error:
                    raise reply.error.as_error()
                yield reply
                if reply.finished:
                    return
        raise self._broken_off()

    async def _events(self, subject: str, body: dict[str, Any], headers: dict[str, str]) -> AsyncGenerator[bytes, None]:
        url = self._url + http_path(subject)
        try:
            async with self._client().stream("POST", url, content=encoded(body), headers=headers) as response:
                if not response.headers.get("content-type", "").startswith(EVENTS):
                    raise self._refusal(response.status_code, await response.aread())
                async for line in _lines(response.aiter_bytes()):
                    if line.startswith(b"data: "):
                        yield line.removeprefix(b"data: ")
        except (httpx2.HTTPError, OSError) as error:
            raise self._unreachable(error) from None

    def _broken_off(self) -> MidspanError:
        return MidspanError(f"the answer from {self._url} broke off", "unavailable")

    def _refusal(self, status: int, body: bytes) -> MidspanError:
        with contextlib.suppress(msgspec.DecodeError, UnicodeDecodeError):
            failure = msgspec.json.decode(body, type=_Refusal).error
            if not failure.message.startswith("there is no route"):
                return failure.as_error()
        if status >= 500:
            return MidspanError(f"{self._url} gives the status {status}; the server behind it is down", "unavailable")
        if status == 413:
            return MidspanError(f"a proxy at {self._url} finds the request too large", "too_large")
        return MidspanError(f"{self._url} gives the status {status}, so it is no Midspan gateway, or an older one")

    def _unreachable(self, error: Exception) -> MidspanError:
        cause: BaseException | None = error
        while cause and not isinstance(cause, ssl.SSLCertVerificationError):
            cause = cause.__cause__ or cause.__context__
        if isinstance(cause, ssl.SSLCertVerificationError):
            remedy = "if `midspan init` made it, name its https-authority.pem in SSL_CERT_FILE"
            return MidspanError(f"the certificate of {self._url} is not trusted ({cause.verify_message}); {remedy}")
        is_silent = isinstance(error, httpx2.TimeoutException)
        reason = f"nothing came for {SILENCE_SECONDS:g} seconds" if is_silent else str(error) or type(error).__name__
        return MidspanError(f"cannot reach {self._url} ({reason})", "unavailable")


async def _lines(pieces: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    """httpx's own lines also end at U+2028, which JSON leaves as it is inside a string."""
    unfinished = bytearray()
    async for piece in pieces:
        *ends, rest = piece.split(b"\n")
        for end in ends:
            yield bytes(unfinished + end)
            unfinished.clear()
        unfinished += rest
