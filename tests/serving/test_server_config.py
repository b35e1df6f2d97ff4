"""`tumorboard serve` rejects an invalid configuration before it starts Ray."""

import socket

import pytest

from tests.serving.clients import API_KEY, NO_KEYS
from tumorboard import TumorboardError
from tumorboard.serving.server_config import ServerSettings, describe_review_setup


def test_non_loopback_host_requires_an_api_key(command, monkeypatch):
    monkeypatch.delenv("TUMORBOARD_API_KEY", raising=False)
    with pytest.raises(TumorboardError, match="needs an API key"):
        command("serve", "any", "--host=0.0.0.0")


def test_unknown_setting_gets_a_suggestion(command):
    with pytest.raises(TumorboardError, match="Did you mean keep_images"):
        command("serve", "any", "--set=keep_image=true")


def test_short_key_is_rejected(command, monkeypatch):
    monkeypatch.setenv("TUMORBOARD_API_KEY", "short")
    with pytest.raises(TumorboardError, match="at least 16"):
        command("serve", "any")


def test_review_key_must_differ_from_the_api_key(command, monkeypatch):
    monkeypatch.setenv("TUMORBOARD_API_KEY", API_KEY)
    monkeypatch.setenv("TUMORBOARD_REVIEW_KEY", API_KEY)
    with pytest.raises(TumorboardError, match="must differ"):
        command("serve", "any")


def test_port_in_use_is_rejected(command, storage_copy):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        _, port = listener.getsockname()
        with pytest.raises(TumorboardError, match="Cannot listen on"):
            command("serve", "first", "--port", port, "--storage", storage_copy)


@pytest.mark.parametrize("keep_images", [False, True])
def test_start_up_message_says_how_to_keep_images_unless_they_are_kept(keep_images):
    text = " ".join(describe_review_setup(ServerSettings(keep_images=keep_images), NO_KEYS, "http://host"))
    assert ("--set keep_images=true" in text) is not keep_images
    assert "Set TUMORBOARD_REVIEW_KEY" in text


@pytest.mark.parametrize("days", ["0", "-1", "true", "1.5"])
def test_retention_must_be_a_positive_number_of_days(command, days):
    with pytest.raises(TumorboardError, match="queue_retention_days"):
        command("serve", "any", f"--set=queue_retention_days={days}")
