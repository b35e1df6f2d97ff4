import fsspec
import pytest

from tests.scans import encode_zip, make_phantom_png, read_sources, write_files
from tumorboard import TumorboardError
from tumorboard.data.dataset import compute_content_hashes, compute_fingerprint
from tumorboard.data.options import DataOptions
from tumorboard.data.sources.manifest_reader import read_manifest
from tumorboard.data.sources.workspace import Workspace

# The names contain glob characters, a space and a non-ASCII letter.
FILES = {
    "glioma/[1].png": make_phantom_png(1),
    "glioma/2.png": make_phantom_png(2),
    "notumor/é 3.png": make_phantom_png(3),
}
TABLE = "path,label\n" + "".join(f"../scans/{name},{name.split('/')[0]}\n" for name in sorted(FILES))


def summarize_source(source):
    """Return the fingerprint of `source` and the origin of its first image."""
    with Workspace() as workspace:
        manifest = read_manifest([source], DataOptions(), workspace)
        fingerprint = compute_fingerprint(manifest, compute_content_hashes(manifest))
        return fingerprint, workspace.get_origin(manifest.entries[0].path)


@pytest.fixture
def expected_fingerprint(tmp_path):
    return summarize_source(write_files(tmp_path / "plain", FILES))[0]


@pytest.fixture
def s3_prefix(s3):
    objects = {f"scans/{name}": content for name, content in FILES.items()}
    objects["scans-other/x/1.png"] = b""  # has the prefix "scans", but is in another directory
    objects["scans.zip"] = encode_zip(FILES)
    objects["tables/a.csv"] = TABLE.encode()
    for key, content in objects.items():
        fsspec.filesystem("s3").pipe_file(f"runs/sources/{key}", content)
    return "s3://runs/sources"


@pytest.mark.parametrize(("prefix", "origin_prefix"), [("", ""), ("scans/", "scans/"), ("scans\\", "scans/")])
def test_zip_is_equivalent_to_its_directory(tmp_path, expected_fingerprint, prefix, origin_prefix):
    members = {prefix + name: content for name, content in FILES.items()} | {"__MACOSX/scans/._1.png": b""}
    write_files(tmp_path, {"scans.zip": encode_zip(members)})
    expected_origin = f"{tmp_path}/scans.zip/{origin_prefix}glioma/2.png"
    assert summarize_source(tmp_path / "scans.zip") == (expected_fingerprint, expected_origin)


@pytest.mark.system
@pytest.mark.parametrize(
    ("key", "origin_directory"), [("scans/", "scans"), ("tables/a.csv", "scans"), ("scans.zip", "scans.zip")]
)
def test_s3_source_is_equivalent_to_the_local_directory(
    s3_prefix, expected_fingerprint, key, origin_directory
):
    expected_origin = f"{s3_prefix}/{origin_directory}/glioma/2.png"
    assert summarize_source(f"{s3_prefix}/{key}") == (expected_fingerprint, expected_origin)


@pytest.mark.system
def test_local_table_can_refer_to_s3_objects(s3_prefix, expected_fingerprint, tmp_path):
    write_files(tmp_path, {"local.csv": TABLE.replace("../", f"{s3_prefix}/").encode()})
    expected_origin = f"{s3_prefix}/scans/glioma/2.png"
    assert summarize_source(tmp_path / "local.csv") == (expected_fingerprint, expected_origin)


@pytest.mark.system
def test_missing_s3_source_is_rejected(s3_prefix):
    with pytest.raises(TumorboardError, match=f"{s3_prefix}/missing does not exist"):
        read_sources(f"{s3_prefix}/missing")
