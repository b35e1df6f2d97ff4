"""The server's settings and its API and review keys."""

import hashlib
import hmac
import ipaddress
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Self

from pydantic import Field, ValidationError

from tumorboard.errors import TumorboardError
from tumorboard.settings import Settings, format_validation_error, get_error_path, get_primary_error

API_KEY_VARIABLE = "TUMORBOARD_API_KEY"
REVIEW_KEY_VARIABLE = "TUMORBOARD_REVIEW_KEY"
MIN_KEY_LENGTH = 16
MAX_FILES_PER_SLICE = 4  # A request, and each of its zips, may have this multiple of `max_slices` as files.

RetentionDays = Annotated[int | None, Field(ge=1, le=36_500, strict=True)]


class ServerSettings(Settings):
    """The settings given with `tumorboard serve --set`, or under `args` in a Serve config file."""

    log: bool = True  # Whether to write the prediction log and the review queue.
    keep_images: bool = False  # Whether to store the pixels of cases that need review.
    # The days after which log files, queued cases and kept images are deleted. None keeps them.
    log_retention_days: RetentionDays = None
    queue_retention_days: RetentionDays = None
    image_retention_days: RetentionDays = None
    max_body_mb: int = Field(64, ge=1)
    max_upload_mb: int = Field(160, ge=1)  # The bodies of all requests in progress together.
    max_study_mb: int = Field(256, ge=1)  # The compressed pixels of all studies that are open in the viewer.
    max_pixels: int = Field(4096**2, ge=1)  # Per slice.
    max_slices: int = Field(512, ge=1)  # Per request.
    max_samples: int = Field(1024, ge=1)  # Per explanation.
    max_predictions: int = Field(128, ge=1)  # Concurrent requests, running or queued.
    max_explanations: int = Field(8, ge=1)  # Concurrent explanation and report requests.
    max_replicas: int | None = Field(None, ge=1)  # Per deployment. None means the cluster's capacity.

    @property
    def max_file_count(self) -> int:
        """The limit on the files of a request or a zip, including those that are skipped."""
        return MAX_FILES_PER_SLICE * self.max_slices

    @classmethod
    def from_mapping(cls, values: Mapping[str, Any]) -> Self:
        """Validate `values`, and raise a `TumorboardError` that names the invalid setting, if any."""
        try:
            return cls.model_validate(values)
        except ValidationError as validation_error:
            error = get_primary_error(validation_error)
            path = get_error_path(error)
            raise TumorboardError(f"{'.'.join(path)}{format_validation_error(error, cls, path)}") from None


@dataclass(frozen=True)
class KeyHashes:
    """The SHA-256 hashes of the server's keys, or `None` for a key that is not set.

    The keys themselves are not kept, because Ray stores and displays a deployment's arguments.
    """

    api: bytes | None
    review: bytes | None

    @classmethod
    def from_environment(cls) -> Self:
        """Read, validate and hash `TUMORBOARD_API_KEY` and `TUMORBOARD_REVIEW_KEY`."""
        api_key = _read_key(API_KEY_VARIABLE)
        review_key = _read_key(REVIEW_KEY_VARIABLE)
        if api_key and api_key == review_key:
            raise TumorboardError(
                f"{REVIEW_KEY_VARIABLE} must differ from {API_KEY_VARIABLE}, which every client has."
            )
        return cls(
            api=_hash_key(api_key) if api_key else None,
            review=_hash_key(review_key) if review_key else None,
        )

    def check_host(self, host: str) -> None:
        """Raise a `TumorboardError` if `host` is not a loopback address and there is no API key."""
        if not (self.api or is_loopback(host)):
            raise TumorboardError(
                f"Serving on {host or 'every address'} needs an API key. Set {API_KEY_VARIABLE}."
            )


def describe_review_setup(settings: ServerSettings, key_hashes: KeyHashes, url: str) -> list[str]:
    """Return the start-up lines that say how the server at `url` treats flagged cases."""
    if not settings.log:
        return ["Flagged cases are not queued for review, because log is false."]
    lines = [
        f"Review flagged cases at {url}/review/page."
        if key_hashes.review
        else f"Flagged cases are queued for `tumorboard review`. Set {REVIEW_KEY_VARIABLE} to review them in "
        "a browser."
    ]
    if not settings.keep_images:
        lines.append(
            "Their images are not kept, so they cannot be viewed or trained on. To keep them, pass "
            "--set keep_images=true."
        )
    return lines


def verify_key(key: str, expected_hash: bytes) -> bool:
    """Return whether `key` hashes to `expected_hash`, using a constant-time comparison."""
    return hmac.compare_digest(_hash_key(key), expected_hash)


def is_loopback(host: str) -> bool:
    """Return whether `host` is `localhost` or an IPv4, IPv6 or IPv4-mapped loopback address."""
    try:
        return ipaddress.ip_address(host.removeprefix("::ffff:")).is_loopback
    except ValueError:
        return host == "localhost"


def _read_key(variable: str) -> str:
    key = os.environ.get(variable, "").strip()
    if key and not (len(key) >= MIN_KEY_LENGTH and key.isascii() and key.isprintable()):
        raise TumorboardError(f"{variable} needs at least {MIN_KEY_LENGTH} printable ASCII characters.")
    return key


def _hash_key(key: str) -> bytes:
    return hashlib.sha256(key.encode()).digest()
