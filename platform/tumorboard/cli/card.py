"""The `card` command."""

import json

from tumorboard.cli.options import JsonOption, ModelArgument, StorageOption


def print_card(
    model_name: ModelArgument, as_json: JsonOption = False, storage_location: StorageOption = None
) -> None:
    """Print a model's card: data, scores, licenses and limits."""
    from tumorboard.reports.model_card import read_card, render_card_markdown, serialize_card
    from tumorboard.runs.run import locate_model
    from tumorboard.storage.path import open_storage

    location = locate_model(open_storage(storage_location), model_name)
    card = read_card(location)
    if as_json:
        print(json.dumps(serialize_card(location.directory, card), indent=1))
    else:
        print(render_card_markdown(location.directory, card))
