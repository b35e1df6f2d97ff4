"""The `weights` command."""

from typing import Annotated

from typer import Option

from tumorboard.cli.options import OverridesOption, SpaceOption, StorageOption


def download_weights(
    space: SpaceOption = None,
    assignments: OverridesOption = None,
    source_location: Annotated[
        str | None,
        Option(
            "--from", metavar="DIR|s3://...", help="Copy the weights from that storage instead of the hub."
        ),
    ] = None,
    storage_location: StorageOption = None,
) -> None:
    """Store a search space's pretrained weights for offline use."""
    from tumorboard.config.loading import load_space
    from tumorboard.config.yaml_parsing import parse_overrides
    from tumorboard.models.pretrained import gather_weights, resolve_backbone_name
    from tumorboard.models.weights_import import import_weights
    from tumorboard.runs.run import CACHE_DIRECTORY
    from tumorboard.storage.path import StoragePath, open_storage

    overrides = parse_overrides(assignments or [])
    search_space = load_space(space or "default", overrides, None, resolve_backbone_name)
    storage = open_storage(storage_location)
    storage.check_writable()
    source_cache = StoragePath.from_location(source_location) / CACHE_DIRECTORY if source_location else None
    cache = storage / CACHE_DIRECTORY
    networks = import_weights(search_space, cache, source_cache).backbones
    for name, size_bytes in gather_weights(networks, cache, source_cache):
        print(f"{size_bytes / 1e6:7.1f} MB  {name}")
    print(f"Searches with --storage {storage} now need no network.")
