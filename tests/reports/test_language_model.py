"""Each outcome of a language-model request against a stub server, and one request to a real server."""

import json
from pathlib import Path

import httpx2
import pytest
from huggingface_hub import hf_hub_download

from tests import weights
from tests.processes import build_environment, find_free_port, is_port_open, run_in_background, wait_until
from tests.reports.examples import CLASSES, FACTS, build_report_text
from tumorboard.reports import language_model
from tumorboard.reports.language_model import LanguageModelEndpoint, generate_report_text
from tumorboard.reports.report_text import build_template_text

TIMEOUT_SECONDS = 200  # no test reaches it
VALID_TEXT = build_report_text("The model finds a glioma, at 91.5%.")
DISCARDED_PREFIX = "This text comes from a template. The language model's text was discarded because "


def generate_with_stub(stub_server, timeout_seconds=TIMEOUT_SECONDS):
    endpoint = LanguageModelEndpoint(stub_server.url, "small", timeout_seconds)
    return generate_report_text(FACTS, CLASSES, endpoint)


@pytest.mark.parametrize(
    "wrapper",
    ["{}", "Here it is:\n```json\n{}\n```", "<think>It asks for {{findings}}.</think>{}"],
    ids=["bare", "code-block", "reasoning"],
)
def test_valid_reply_is_used(stub_server, wrapper):
    stub_server.reply = wrapper.format(VALID_TEXT.model_dump_json())
    assert generate_with_stub(stub_server) == (
        VALID_TEXT,
        "This text was written by the language model small, from computed facts.",
    )


def test_request_contains_the_facts(stub_server):
    generate_with_stub(stub_server)
    (request,) = stub_server.requests
    body = json.loads(request.partition("\n\n")[2])
    assert body["model"] == "small"
    assert json.loads(body["messages"][-1]["content"]) == FACTS.model_dump()


def test_openai_variables_do_not_change_the_request(stub_server, monkeypatch):
    monkeypatch.setenv("TUMORBOARD_LLM_KEY", "configured-key")
    generate_with_stub(stub_server)
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "X-Api-Key: SECRET\nAuthorization: Bearer SECRET")
    for name in ("API_KEY", "ADMIN_KEY", "ORG_ID", "PROJECT_ID"):
        monkeypatch.setenv(f"OPENAI_{name}", "SECRET")
    generate_with_stub(stub_server)
    expected_request, request = stub_server.requests
    assert request == expected_request
    assert "Authorization: Bearer configured-key" in request


@pytest.mark.parametrize("parameter", ["max_tokens", "temperature", "max_completion_tokens"])
def test_server_that_rejects_an_optional_parameter_writes_the_text(stub_server, parameter):
    stub_server.rejected_parameters = {parameter}
    stub_server.reply = VALID_TEXT.model_dump_json()
    assert generate_with_stub(stub_server)[0] == VALID_TEXT


@pytest.mark.parametrize(
    ("reply", "expected_reason"),
    [
        ("Sure!", "it is not in the requested JSON format."),
        ('{"findings": "Glioma."}', "it is not in the requested JSON format."),
        (
            build_report_text("Glioma, 3 cm.").model_dump_json(),
            "it gives a number, size or grade that is not among the facts.",
        ),
    ],
    ids=["prose", "missing-sections", "invented-size"],
)
def test_invalid_reply_is_replaced_by_the_template(stub_server, reply, expected_reason):
    stub_server.reply = reply
    assert generate_with_stub(stub_server) == (build_template_text(FACTS), DISCARDED_PREFIX + expected_reason)


def test_server_error_falls_back_to_the_template(stub_server):
    stub_server.status = 500
    text, source = generate_with_stub(stub_server)
    assert text == build_template_text(FACTS)
    assert "server failed (500)" in source


def test_timeout_falls_back_to_the_template(stub_server):
    stub_server.reply = None
    text, source = generate_with_stub(stub_server, timeout_seconds=0.2)
    assert text == build_template_text(FACTS)
    assert "did not answer within 0.2 seconds" in source


@pytest.mark.system
def test_real_model_is_queried_and_its_reply_is_validated(tmp_path, monkeypatch):
    replies = []
    request_completion = language_model.request_completion
    post = httpx2.post

    def post_with_token_limit(url, json, **options):
        """Keeps the reply of this small model short and repeatable."""
        return post(url, json=json | {"max_tokens": 200, "temperature": 0}, **options)

    def record_completion(endpoint, facts):
        replies.append(request_completion(endpoint, facts))
        return replies[-1]

    monkeypatch.setattr(httpx2, "post", post_with_token_limit)
    monkeypatch.setattr(language_model, "request_completion", record_completion)
    (model_directory,) = {
        str(Path(hf_hub_download(weights.LANGUAGE_MODEL, filename)).parent)
        for filename in weights.LANGUAGE_MODEL_FILES
    }
    port = find_free_port()
    log_path = tmp_path / "log"
    serve_command = ["transformers", "serve", model_directory, "--host=127.0.0.1", f"--port={port}"]
    with run_in_background(*serve_command, env=build_environment(), log_path=log_path):
        wait_until(lambda: is_port_open(port), log_path)
        endpoint = LanguageModelEndpoint(f"http://127.0.0.1:{port}/v1", model_directory, TIMEOUT_SECONDS)
        text, source = generate_report_text(FACTS, CLASSES, endpoint)

    assert len(replies) == 1, f"{source}\n{log_path.read_text()}"
    assert "glioma" in replies[0].casefold()  # the system prompt names no class, so this comes from FACTS
    # A model of 135 million parameters echoes the facts instead of following the requested format.
    assert source.startswith(DISCARDED_PREFIX)
    assert text == build_template_text(FACTS)
