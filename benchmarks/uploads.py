"""Sends concurrent uploads at the size limit to a server with default settings, and measures its memory.

    python benchmarks/uploads.py MODEL

MODEL is a run directory. Each upload is a valid NIfTI volume, and each client sends all of it.
"""

import argparse
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress

import httpx
import nibabel
import numpy as np
import psutil
from process_monitor import TUMORBOARD_EXECUTABLE
from serving import start_server

from tumorboard.serving.server_config import ServerSettings

CLIENT_COUNT = 128
SLICE_SIZE = 1024
CHUNK_BYTES = 2**20
SAMPLING_INTERVAL_SECONDS = 0.2


def encode_largest_volume() -> bytes:
    """Return a NIfTI file of noise, which does not compress, with as many slices as `max_body_mb` allows."""
    shape = (SLICE_SIZE, SLICE_SIZE - 1, ServerSettings().max_body_mb * 2**20 // (2 * SLICE_SIZE**2))
    voxels = np.random.default_rng(0).integers(2**15, size=shape, dtype=np.int16)
    return nibabel.Nifti1Image(voxels, np.diag([1.0, 1, 5, 1])).to_bytes()


def measure_memory_gb(process: psutil.Process) -> float:
    """Return the resident memory of `process` and its descendants. Shared pages count once for each."""
    byte_count = 0
    for member in (process, *process.children(recursive=True)):
        with suppress(psutil.NoSuchProcess):
            byte_count += member.memory_info().rss
    return byte_count / 1e9


def run_upload_round(client: httpx.Client, process: psutil.Process, route: str, volume: bytes) -> None:
    request = client.build_request("POST", route, files={"file": ("volume.nii", volume)})
    body = request.read()
    chunks = [body[start : start + CHUNK_BYTES] for start in range(0, len(body), CHUNK_BYTES)]

    def send_upload() -> int | str:
        try:
            return client.post(route, content=iter(chunks), headers=request.headers).status_code
        except httpx.TransportError as error:
            return type(error).__name__

    peak_gb = initial_gb = measure_memory_gb(process)
    with ThreadPoolExecutor(CLIENT_COUNT) as pool:
        futures = [pool.submit(send_upload) for _ in range(CLIENT_COUNT)]
        while wait(futures, SAMPLING_INTERVAL_SECONDS).not_done:
            peak_gb = max(peak_gb, measure_memory_gb(process))
    status_counts = dict(Counter(future.result() for future in futures))
    print(
        f"{route}: {CLIENT_COUNT} uploads of {len(body) / 2**20:.1f} MiB, {initial_gb:.2f} GB before, "
        f"{peak_gb:.2f} GB at the peak, statuses {status_counts}",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--routes", nargs="+", default=["/predict", "/studies"])
    arguments = parser.parse_args()
    volume = encode_largest_volume()
    with (
        tempfile.TemporaryDirectory() as storage,
        start_server(TUMORBOARD_EXECUTABLE, "serve", arguments.model, "--storage", storage) as (
            client,
            process,
        ),
        httpx.Client(
            base_url=client.base_url, trust_env=False, timeout=300, limits=httpx.Limits(max_connections=None)
        ) as load_client,
    ):
        for route in arguments.routes:
            run_upload_round(load_client, process, route, volume)


if __name__ == "__main__":
    main()
