"""An in-memory LRU cache of pretrained backbones and their runtimes, which take seconds to create."""

from dataclasses import dataclass, field

from tumorboard.config.architecture import Architecture
from tumorboard.models.backbones import Backbone, build_backbone
from tumorboard.models.serialization import BackboneState
from tumorboard.runtimes.backends import Runtime, select_fastest_runtime
from tumorboard.runtimes.device import DeviceConfig
from tumorboard.storage.path import StoragePath

MAX_CACHED_BACKBONES = 3


@dataclass(frozen=True)
class _CacheEntry:
    state: BackboneState
    runtimes: dict[DeviceConfig, Runtime] = field(default_factory=dict)


class BackboneCache:
    """Holds each recently used architecture at one input size. It is not thread-safe.

    The backbones are shared, so callers must not train them. `cache` is the storage directory with pretrained
    weights and OpenVINO graphs, and `channels` is the channel count of the images.
    """

    def __init__(self, cache: StoragePath, channels: int) -> None:
        self.cache = cache
        self.channels = channels
        self._entries: dict[Architecture, _CacheEntry] = {}  # least recently used first

    def get_backbone(self, architecture: Architecture, size: int) -> Backbone:
        """Return the pretrained backbone, building it on a cache miss."""
        return self._get_entry(architecture, size).state.backbone

    def get_pretrained(
        self, architecture: Architecture, size: int, device_config: DeviceConfig
    ) -> tuple[Backbone, Runtime]:
        """Return the pretrained backbone and its fastest runtime for `device_config`."""
        entry = self._get_entry(architecture, size)
        if device_config not in entry.runtimes:
            entry.runtimes[device_config] = self._create_runtime(entry.state, device_config)
        return entry.state.backbone, entry.runtimes[device_config]

    def get_runtime(self, state: BackboneState, device_config: DeviceConfig) -> Runtime:
        """Return a cached runtime with the same weights as `state`, or else a new one that is not cached."""
        for entry in self._entries.values():
            if device_config in entry.runtimes and entry.state.content_hash == state.content_hash:
                return entry.runtimes[device_config]
        return self._create_runtime(state, device_config)

    def _get_entry(self, architecture: Architecture, size: int) -> _CacheEntry:
        entry = self._entries.pop(architecture, None)
        if entry is None or entry.state.size != size:
            del entry  # evict before building, to limit peak memory
            while len(self._entries) >= MAX_CACHED_BACKBONES:
                del self._entries[next(iter(self._entries))]
            entry = _CacheEntry(BackboneState.from_backbone(build_backbone(architecture, size, self.cache)))
        self._entries[architecture] = entry
        return entry

    def _create_runtime(self, state: BackboneState, device_config: DeviceConfig) -> Runtime:
        return select_fastest_runtime(state, device_config, self.channels, self.cache)
