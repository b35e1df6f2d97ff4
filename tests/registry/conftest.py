import shutil

import pytest


@pytest.fixture(scope="module")
def module_storage(searched, tmp_path_factory):
    """A copy of the `searched` run for module-scoped fixtures, which cannot use `storage_copy`."""
    storage = tmp_path_factory.mktemp("storage")
    shutil.copytree(searched.run_directory, storage / "first")
    shutil.copytree(searched.storage / "cache/compiled", storage / "cache/compiled")
    return storage
