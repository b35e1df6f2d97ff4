"""Policies and features in which S3 servers differ. A stub answers s3fs's requests without a socket."""

from datetime import UTC, datetime

import pytest
from botocore.exceptions import ClientError
from s3fs import S3FileSystem
from s3fs.errors import translate_boto_error

from tumorboard import TumorboardError
from tumorboard.storage.leases import acquire_lease
from tumorboard.storage.path import StoragePath

PREFIX = "team"


def build_error(code):
    return translate_boto_error(ClientError({"Error": {"Code": code, "Message": code}}, "operation"))


class StubS3Server:
    """One bucket of empty objects, with a policy that is limited to PREFIX/*."""

    def __init__(self):
        self.keys = set()
        self.allows_deletes = True
        self.conditional_writes = "supported"  # or "ignored" or "rejected"

    def answer_request(self, method, parameters):
        if method == "delete_objects":
            return self.delete_objects([entry["Key"] for entry in parameters["Delete"]["Objects"]])
        key = parameters.get("Key") or parameters["Prefix"]
        if not key.startswith(f"{PREFIX}/"):
            raise build_error("AccessDenied")
        return getattr(self, method)(key, parameters)

    def list_objects_v2(self, prefix, parameters):
        keys = sorted(key for key in self.keys if key.startswith(prefix))
        contents = [{"Key": key, "Size": 0, "LastModified": datetime.now(UTC)} for key in keys]
        return {"Contents": contents, "KeyCount": len(keys)}

    def head_object(self, key, parameters):
        if key not in self.keys:
            raise build_error("404")
        return {"ContentLength": 0}

    def put_object(self, key, parameters):
        if "IfNoneMatch" in parameters and self.conditional_writes == "rejected":
            raise build_error("NotImplemented")
        if "IfNoneMatch" in parameters and self.conditional_writes == "supported" and key in self.keys:
            raise build_error("PreconditionFailed")
        self.keys.add(key)

    def delete_objects(self, keys):
        if not self.allows_deletes:  # S3 answers with the status 200, and lists the errors in the body
            return {"Errors": [{"Key": key, "Code": "AccessDenied"} for key in keys]}
        self.keys -= set(keys)
        return {}


@pytest.fixture
def server(monkeypatch):
    server = StubS3Server()

    async def call_stub(_filesystem, method, *_defaults, **parameters):
        return server.answer_request(method, parameters)

    monkeypatch.setattr(S3FileSystem, "_call_s3", call_stub)
    monkeypatch.setattr(
        S3FileSystem, "call_s3", lambda _, method, **rest: server.answer_request(method, rest)
    )
    monkeypatch.setattr(
        StoragePath, "filesystem", S3FileSystem(use_listings_cache=False, skip_instance_cache=True)
    )
    return server


@pytest.fixture
def storage(server):
    return StoragePath.from_location(f"s3://bucket/{PREFIX}")


def test_policy_that_is_limited_to_the_prefix_suffices(server, storage):
    assert storage.list_names() == []
    storage.check_writable()
    storage.check_exclusive_creation()
    assert server.keys == set()


def test_denied_delete_is_an_error(server, storage):
    storage.write_bytes("directory/file", b"")
    server.allows_deletes = False
    with pytest.raises(OSError, match=r"s3://bucket/team/directory.* cannot be deleted \(AccessDenied\)"):
        storage.remove("directory")
    with pytest.raises(TumorboardError, match="s3:DeleteObject"):
        storage.check_writable()


def test_directory_marker_is_not_a_child_and_is_removed_with_its_directory(server, storage):
    server.keys = {f"{PREFIX}/history/", f"{PREFIX}/history/0.json"}
    assert (storage / "history").list_names() == ["0.json"]
    storage.remove("history")
    assert server.keys == set()


@pytest.mark.parametrize("conditional_writes", ["ignored", "rejected"])
def test_server_without_conditional_writes_grants_no_lease(server, storage, conditional_writes):
    server.conditional_writes = conditional_writes
    with (
        pytest.raises(TumorboardError, match="does not support If-None-Match"),
        acquire_lease(storage, "first"),
    ):
        pass
    assert server.keys == set()
