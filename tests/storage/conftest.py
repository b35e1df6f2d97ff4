import uuid

import pytest

from tumorboard.storage.path import StoragePath


@pytest.fixture(params=["disk", pytest.param("s3", marks=pytest.mark.system)])
def storage(request, tmp_path):
    """An empty directory on each backend. The name on disk contains glob characters."""
    if request.param == "disk":
        return StoragePath.from_location(tmp_path / "name [with brackets]")
    request.getfixturevalue("s3")
    return StoragePath.from_location(f"s3://runs/{uuid.uuid4().hex}")
