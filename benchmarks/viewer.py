"""Steps through a volume in the server's page with Chromium, and times each key press until its slice shows.

    python benchmarks/viewer.py MODEL

MODEL is a run directory. Stepping starts as soon as the viewer opens, while pixels and overlays still load.
"""

import argparse
import gzip
import shutil
import tempfile
import time
from pathlib import Path

import cv2
import nibabel
import numpy as np
from playwright.sync_api import Page, sync_playwright
from process_monitor import TUMORBOARD_EXECUTABLE
from serving import start_server

from tumorboard.data.phantoms import generate_phantom

SLICE_COUNT = 155
SLICE_SIZE = 240
KEY_INTERVAL_SECONDS = 1 / 30  # The repeat rate of a held key.
# Resolves `stepMs` with the time from the next key press until the frame that shows the slice is complete.
TIMER_SCRIPT = """(sliceIndex) => {
  const canvas = document.querySelector(".stage canvas");
  window.stepMs = new Promise((resolve) => addEventListener("keydown", ({ timeStamp }) => {
    const pollSlice = () => canvas.dataset.slice === `${sliceIndex}`
      ? setTimeout(() => resolve(performance.now() - timeStamp))
      : requestAnimationFrame(pollSlice);
    requestAnimationFrame(pollSlice);
  }, { once: true }));
}"""


def encode_volume() -> bytes:
    """Return a compressed 16-bit NIfTI volume with the dimensions of a BraTS scan."""
    labels = ["glioma" if 90 <= position < 110 else "no_tumor" for position in range(SLICE_COUNT)]
    slices = [generate_phantom(label, 0, position)[0] for position, label in enumerate(labels)]
    voxels = np.stack([cv2.resize(8 * image.astype(np.int16), (SLICE_SIZE, SLICE_SIZE)) for image in slices])
    return gzip.compress(nibabel.Nifti1Image(voxels.T, np.diag([-1.0, -1, 1, 1])).to_bytes(), 1)


def measure_step_ms(page: Page, key: str, slice_index: int) -> float:
    page.evaluate(TIMER_SCRIPT, slice_index)
    page.keyboard.press(key)
    step_ms = page.evaluate("stepMs")
    time.sleep(max(KEY_INTERVAL_SECONDS - step_ms / 1000, 0))
    return step_ms


def measure_stepping(page: Page, volume_path: Path) -> None:
    start_time = time.perf_counter()
    page.set_input_files("#files", volume_path)
    page.locator(".stage canvas[data-slice]:not([data-slice=''])").wait_for()
    print(f"first slice after {time.perf_counter() - start_time:.1f} s")
    keys = ["Home", *["ArrowDown"] * (SLICE_COUNT - 1)]
    times = [measure_step_ms(page, key, slice_index) for slice_index, key in enumerate(keys)]
    median_ms, p95_ms, max_ms = np.quantile(times, [0.5, 0.95, 1])
    print(
        f"{len(times)} steps: median {median_ms:.0f} ms, 95th percentile {p95_ms:.0f} ms, max {max_ms:.0f} ms"
    )
    print(
        "slowest:",
        ", ".join(f"{times[index]:.0f} ms at slice {index}" for index in np.argsort(times)[:-6:-1]),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    model_name = parser.parse_args().model
    with (
        tempfile.TemporaryDirectory() as directory,
        start_server(TUMORBOARD_EXECUTABLE, "serve", model_name, "--storage", directory) as (client, _),
        sync_playwright() as playwright,
    ):
        volume_path = Path(directory, "volume.nii.gz")
        volume_path.write_bytes(encode_volume())
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        page.set_default_timeout(300_000)
        page.goto(str(client.base_url))
        measure_stepping(page, volume_path)


if __name__ == "__main__":
    main()
