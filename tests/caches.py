"""Reuses the shared search's OpenVINO graphs, each of which takes seconds to convert."""

import shutil


def copy_compiled_graphs(source_storage, target_storage):
    temporary_files = shutil.ignore_patterns(".*")  # another worker may be writing to the cache
    shutil.copytree(
        source_storage / "cache/compiled", target_storage / "cache/compiled", ignore=temporary_files
    )
