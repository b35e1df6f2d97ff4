"""The middleware that authenticates a request and applies the load limits before its body is read."""

import asyncio
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal
from urllib.parse import quote, urlsplit

from starlette.datastructures import Headers, MutableHeaders
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tumorboard.serving.messages import InferenceBackend
from tumorboard.serving.prometheus_metrics import ServerMetrics
from tumorboard.serving.server_config import (
    API_KEY_VARIABLE,
    REVIEW_KEY_VARIABLE,
    KeyHashes,
    ServerSettings,
    is_loopback,
    verify_key,
)

PUBLIC_PATHS = ("/", "/review/page", "/health", "/ready", "/openapi.json")
VERSION_HEADER = "X-Model-Version"
RETRY_AFTER_HEADERS = {"Retry-After": "2"}
SECURITY_HEADERS = {
    "Cache-Control": "no-store",
    "X-Content-Type-Options": "nosniff",
    "X-Frame-Options": "DENY",
}
UPLOAD_IDLE_TIMEOUT_SECONDS = 30
PROXY_HEADERS = ("forwarded", "via", "x-forwarded-for", "x-forwarded-host", "x-forwarded-proto", "x-real-ip")
UPLOADS_BUSY_DETAIL = "The server is busy with other uploads. Retry later."

# The kinds of request that have a concurrency limit.
type RequestKind = Literal["predictions", "explanations"]


class AuthMiddleware:
    """Rejects unauthorized, oversized and excess requests, and adds the common headers to every response.

    It also records each request's latency in `metrics`.
    """

    def __init__(
        self,
        app: ASGIApp,
        backend: InferenceBackend,
        key_hashes: KeyHashes,
        settings: ServerSettings,
        metrics: ServerMetrics,
    ) -> None:
        self._app = app
        self._backend = backend
        self._key_hashes = key_hashes
        self._metrics = metrics
        self._max_body_bytes = settings.max_body_mb * 2**20
        self._concurrency_limits = {
            "predictions": settings.max_predictions,
            "explanations": settings.max_explanations,
        }
        self._active_counts = Counter[RequestKind | None]()
        # One request of `max_body_mb` always fits.
        self._upload_budget = UploadBudget(max(settings.max_upload_mb, settings.max_body_mb) * 2**20)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        start_time = time.perf_counter()
        path = scope["path"].removeprefix(scope.get("root_path", "")) or "/"
        kind = _classify_request(path)

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                headers.setdefault(VERSION_HEADER, encode_model_name(self._backend.status.name))
                headers.update(SECURITY_HEADERS)
                # The label is the route's template, so that text from a client never enters the metrics.
                route = getattr(scope.get("route"), "path", kind or "other")
                self._metrics.record_request(route, message["status"], time.perf_counter() - start_time)
            await send(message)

        if error_response := self._check_authorization(scope, path) or self._check_limits(scope, kind):
            return await error_response(scope, receive, send_with_headers)
        self._active_counts[kind] += 1
        try:
            with self._upload_budget.reserve_bytes(_get_content_length(scope), receive) as counting_receive:
                await self._app(scope, _add_idle_timeout(counting_receive), send_with_headers)
        finally:
            self._active_counts[kind] -= 1

    def _check_authorization(self, scope: Scope, path: str) -> JSONResponse | None:
        """Return a 401 or 403 response if the request may not access `path`."""
        if not self._key_hashes.api and (cause := _describe_foreign_request(scope)):
            return JSONResponse({"detail": f"This server has no {API_KEY_VARIABLE}, so it {cause}."}, 403)
        is_review_route = path.startswith("/review") and path not in PUBLIC_PATHS
        if is_review_route and not self._key_hashes.review:
            detail = f"The review queue is disabled, because this server has no {REVIEW_KEY_VARIABLE}."
            return JSONResponse({"detail": detail}, 403)
        expected_hash = self._key_hashes.review if is_review_route else self._key_hashes.api
        headers = Headers(scope=scope)
        key = headers.get("x-api-key") or headers.get("authorization", "").partition(" ")[2]
        if path in PUBLIC_PATHS or not expected_hash or verify_key(key.strip(), expected_hash):
            return None
        detail = f"Send the {'review' if is_review_route else 'API'} key as `Authorization: Bearer KEY`."
        return JSONResponse({"detail": detail}, 401, {"WWW-Authenticate": "Bearer"})

    def _check_limits(self, scope: Scope, kind: RequestKind | None) -> JSONResponse | None:
        """Return a 413 response for an oversized body, or a 503 response at a load limit."""
        content_length = _get_content_length(scope)
        if content_length > self._max_body_bytes:
            detail = f"Content Too Large: this server's limit is {self._max_body_bytes // 2**20} MiB."
            return JSONResponse({"detail": detail}, 413)
        if kind and self._active_counts[kind] >= self._concurrency_limits[kind]:
            detail = f"The server is busy with {self._active_counts[kind]} {kind}. Retry later."
            return JSONResponse({"detail": detail}, 503, RETRY_AFTER_HEADERS)
        if not self._upload_budget.has_capacity(content_length):
            return JSONResponse({"detail": UPLOADS_BUSY_DETAIL}, 503, RETRY_AFTER_HEADERS)
        return None


class UploadBudget:
    """Bounds the total size of the bodies of the requests in progress, and thereby their memory."""

    def __init__(self, max_bytes: int) -> None:
        self._available_bytes = max_bytes

    def has_capacity(self, byte_count: int) -> bool:
        """Return whether `byte_count` more bytes fit."""
        return byte_count <= self._available_bytes

    @contextmanager
    def reserve_bytes(self, content_length: int, receive: Receive) -> Iterator[Receive]:
        """Reserve `content_length` bytes, and yield a wrapper of `receive` that reserves any beyond them.

        A chunked request declares no length, so it gets 503 once a chunk does not fit.
        """
        reserved_bytes, received_bytes = content_length, 0
        self._available_bytes -= reserved_bytes

        async def receive_within_budget() -> Message:
            nonlocal reserved_bytes, received_bytes
            message = await receive()
            received_bytes += len(message.get("body", b""))
            extra_bytes = max(received_bytes - reserved_bytes, 0)
            if not self.has_capacity(extra_bytes):
                raise HTTPException(503, UPLOADS_BUSY_DETAIL, RETRY_AFTER_HEADERS)
            self._available_bytes -= extra_bytes
            reserved_bytes += extra_bytes
            return message

        try:
            yield receive_within_budget
        finally:
            self._available_bytes += reserved_bytes


def encode_model_name(model_name: str) -> str:
    """Percent-encode `model_name` for use as a header value, which must be ASCII."""
    return quote(model_name, safe="@")


def _describe_foreign_request(scope: Scope) -> str | None:
    """Return why a request may come from another machine or another site's page, or None if it cannot."""
    headers = Headers(scope=scope)
    # Checking the local address of each request protects a server without a key however it was started.
    if not is_loopback((scope.get("server") or ("",))[0]):
        return "answers on loopback only"
    if any(name in headers for name in PROXY_HEADERS):
        return "answers no request that a proxy forwards"
    host = headers.get("host", "localhost").casefold()
    # A site whose name resolves to a loopback address sends that name.
    if not is_loopback(_parse_hostname(host)):
        return "answers only requests whose Host is localhost or a loopback address"
    if headers.get("origin", f"http://{host}").casefold() != f"http://{host}":
        return "answers no request from another site's page"
    return None


def _parse_hostname(host: str) -> str:
    try:
        return urlsplit(f"//{host}").hostname or ""
    except ValueError:
        return ""


def _get_content_length(scope: Scope) -> int:
    content_length = Headers(scope=scope).get("content-length", "")
    return int(content_length) if content_length.isdecimal() else 0


def _classify_request(path: str) -> RequestKind | None:
    if path.startswith("/predict") or path == "/studies":
        return "predictions"
    if path.startswith(("/explain", "/report")) or path.endswith(("/overlay", "/report")):
        return "explanations"
    return None


def _add_idle_timeout(receive: Receive) -> Receive:
    """Wrap `receive` so that a stalled upload gets 408 and stops counting toward the concurrency limit."""
    expects_body = True

    async def receive_with_timeout() -> Message:
        nonlocal expects_body
        try:
            message = await asyncio.wait_for(receive(), UPLOAD_IDLE_TIMEOUT_SECONDS if expects_body else None)
        except TimeoutError:
            raise HTTPException(
                408, f"The upload sent no data for {UPLOAD_IDLE_TIMEOUT_SECONDS} s."
            ) from None
        expects_body = message.get("more_body", False)
        return message

    return receive_with_timeout
