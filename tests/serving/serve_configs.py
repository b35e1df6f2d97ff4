"""The Ray Serve config that the project ships."""

import yaml

from tests.processes import REPOSITORY_ROOT


def read_shipped_config():
    return yaml.safe_load((REPOSITORY_ROOT / "serve/config.yaml").read_text())


def write_config(directory, **http_options):
    config = read_shipped_config()
    config["http_options"] |= http_options
    path = directory / "config.yaml"
    path.write_text(yaml.safe_dump(config))
    return path
