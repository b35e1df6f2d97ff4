"""The `serve` command."""

import sys
from pathlib import Path
from typing import Annotated

from typer import Option

from tumorboard.cli.options import ModelArgument, OverridesOption, StorageOption


def serve_model(
    model_name: ModelArgument,
    host: Annotated[
        str, Option(help="The address to listen on. Any but loopback requires TUMORBOARD_API_KEY.")
    ] = "127.0.0.1",
    port: Annotated[int, Option(min=1, max=65535, help="The port to listen on.")] = 8000,
    assignments: OverridesOption = None,
    storage_location: StorageOption = None,
) -> None:
    """Serve a model over HTTP until Ctrl-C.

    If MODEL is an alias, the server switches to each model that is promoted to it.
    """
    from tumorboard.config.yaml_parsing import parse_overrides
    from tumorboard.runs.run import locate_model
    from tumorboard.serving.server_config import KeyHashes, ServerSettings, describe_review_setup
    from tumorboard.storage.path import open_storage

    key_hashes = KeyHashes.from_environment()
    key_hashes.check_host(host)
    settings = ServerSettings.from_mapping(parse_overrides(assignments or []))
    location = locate_model(open_storage(storage_location), model_name)
    terminal = sys.stderr  # The Ray session redirects `sys.stderr` to its log file.

    def print_usage(log_path: Path) -> None:
        url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
        print(
            f"Serving {model_name} at {url}. Ray's log is {log_path}. Open that address, or try:",
            f"  curl -F file=@IMAGE {url}/predict",
            f"  curl -F file=@IMAGE '{url}/explain?format=png' -o overlay.png",
            *describe_review_setup(settings, key_hashes, url),
            sep="\n",
            file=terminal,
            flush=True,
        )

    print(f"Starting Ray Serve for {model_name}...", file=terminal)

    # This imports Ray, so it follows the validation of the arguments.
    from tumorboard.serving.server import serve_forever

    serve_forever(location, storage_location, settings, host, port, print_usage)
