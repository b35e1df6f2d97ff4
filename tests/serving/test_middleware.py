"""Authentication and the upload limits. The API runs in process, so these tests open no socket."""

import asyncio

import httpx
import pytest
from fastapi.testclient import TestClient

from tests.serving.clients import API_KEY, create_stub_api
from tumorboard.serving.messages import ErrorResponse
from tumorboard.serving.server_config import KeyHashes, ServerSettings

FOREIGN_HEADERS = [
    {"Host": "other.example:8000"},
    {"Host": "localhost.other.example"},
    {"Host": "["},
    {"Origin": "https://other.example"},
    {"Origin": "http://127.0.0.1:3000"},
    {"Origin": "null"},
    {"X-Forwarded-For": "192.0.2.1"},
    {"X-Real-IP": "192.0.2.1"},
    {"Forwarded": "for=192.0.2.1"},
    {"Via": "1.1 proxy"},
]


async def count_uploads(uploads):
    return ErrorResponse(f"The backend received {len(uploads)} files.")


def post_files(file_count=1, headers=None, **options):
    client = TestClient(create_stub_api(predict=count_uploads, **options), base_url="http://127.0.0.1:8000")
    return client.post("/predict", files=[("file", b"scan")] * file_count, headers=headers)


def test_review_routes_are_forbidden_without_a_review_key():
    assert TestClient(create_stub_api(), base_url="http://127.0.0.1").get("/review").status_code == 403


@pytest.mark.parametrize(("local_address", "expected_status"), [("127.0.0.1", 200), ("192.0.2.1", 403)])
def test_server_without_a_key_answers_only_on_loopback(local_address, expected_status):
    client = TestClient(create_stub_api(), base_url=f"http://{local_address}")
    assert client.get("/health").status_code == expected_status


@pytest.mark.parametrize(
    ("headers", "expected_status"),
    [
        ({"Authorization": f"Bearer {API_KEY}"}, 200),
        ({"X-API-Key": API_KEY}, 200),
        ({"X-API-Key": API_KEY[:-1]}, 401),
        ({}, 401),
    ],
)
def test_api_key_is_required_in_either_header(headers, expected_status, monkeypatch):
    monkeypatch.setenv("TUMORBOARD_API_KEY", API_KEY)
    client = TestClient(create_stub_api(key_hashes=KeyHashes.from_environment()))
    assert client.get("/model", headers=headers).status_code == expected_status


@pytest.mark.parametrize("headers", FOREIGN_HEADERS, ids=str)
def test_foreign_request_reaches_the_backend_only_with_a_key(headers, monkeypatch):
    assert post_files(headers=headers).status_code == 403
    monkeypatch.setenv("TUMORBOARD_API_KEY", API_KEY)
    response = post_files(headers=headers | {"X-API-Key": API_KEY}, key_hashes=KeyHashes.from_environment())
    assert "The backend received" in response.text


@pytest.mark.parametrize("host", ["127.0.0.1:8000", "LocalHost:9000", "[::1]:8000"])
def test_server_without_a_key_answers_its_own_page(host):
    assert "The backend received" in post_files(headers={"Host": host, "Origin": f"http://{host}"}).text


def test_max_slices_sets_the_limit_on_files():
    assert "received 1200 files" in post_files(1200, settings=ServerSettings(max_slices=1200)).text
    response = post_files(41, settings=ServerSettings(max_slices=10))
    assert response.status_code == 413
    assert "limit is 10 slices" in response.text


@pytest.mark.parametrize("is_chunked", [False, True])
def test_upload_beyond_the_bytes_in_flight_gets_503_until_they_are_released(is_chunked):
    async def post_uploads():
        pending_uploads, release_event = asyncio.Queue(), asyncio.Event()

        async def wait_for_release(uploads):
            if len(uploads[0].content) > 1000:
                pending_uploads.put_nowait(uploads)
                await release_event.wait()
            return await count_uploads(uploads)

        api = create_stub_api(
            settings=ServerSettings(max_body_mb=1, max_upload_mb=2), predict=wait_for_release
        )
        client = httpx.AsyncClient(transport=httpx.ASGITransport(api), base_url="http://127.0.0.1")

        async def post_bytes(byte_count):
            request = client.build_request("POST", "/predict", files={"file": bytes(byte_count)})
            if is_chunked:
                del request.headers["Content-Length"]
            return (await client.send(request)).status_code

        async with asyncio.timeout(60):
            tasks = [asyncio.create_task(post_bytes(900_000)) for _ in range(2)]
            for _ in tasks:
                await pending_uploads.get()
            statuses = [await post_bytes(900_000), await post_bytes(100)]
            release_event.set()
            return [*statuses, *await asyncio.gather(*tasks), await post_bytes(900_000)]

    assert asyncio.run(post_uploads()) == [503, 422, 422, 422, 422]  # The stub backend answers with 422.


def test_stalled_upload_gets_408(monkeypatch):
    async def generate_stalled_body():
        yield b"--x\r\n"
        await asyncio.Event().wait()

    async def post_upload():
        transport = httpx.ASGITransport(create_stub_api())
        client = httpx.AsyncClient(transport=transport, base_url="http://127.0.0.1")
        headers = {"Content-Type": "multipart/form-data; boundary=x"}
        async with asyncio.timeout(60):
            return await client.post("/predict", content=generate_stalled_body(), headers=headers)

    monkeypatch.setattr("tumorboard.serving.middleware.UPLOAD_IDLE_TIMEOUT_SECONDS", 0.05)
    assert asyncio.run(post_upload()).status_code == 408
