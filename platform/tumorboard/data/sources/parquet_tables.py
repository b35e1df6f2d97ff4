"""Reads Parquet files, including the embedded images and class names of Hugging Face datasets."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
from pyarrow import parquet

from tumorboard.data.sources.archives import MAX_COMPRESSION_RATIO, RATIO_EXEMPT_BYTES
from tumorboard.data.sources.workspace import Workspace

_MIN_ROW_BYTES = 64  # limits the row count, since run-length encoding stores many rows in a few bytes
_IMAGE_BATCH_SIZE = 32


def compute_text_size(file: Path) -> int:
    """Return the uncompressed bytes that `file` declares, without those of its embedded images."""
    parquet_file = parquet.ParquetFile(file)
    image_columns = _find_image_columns(parquet_file.schema_arrow)
    row_groups = map(parquet_file.metadata.row_group, range(parquet_file.num_row_groups))
    chunks = (group.column(index) for group in row_groups for index in range(group.num_columns))
    declared_bytes = sum(
        chunk.total_uncompressed_size
        for chunk in chunks
        if chunk.path_in_schema.removesuffix(".bytes") not in image_columns
    )
    return max(declared_bytes, _MIN_ROW_BYTES * parquet_file.metadata.num_rows)


def read_parquet_rows(file: Path, workspace: Workspace) -> list[list[Any]]:
    """Return the header and the rows. Embedded images are written to `workspace` and replaced by paths."""
    parquet_file = parquet.ParquetFile(file)
    schema = parquet_file.schema_arrow
    image_columns = _find_image_columns(schema)
    features = (
        json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features", {})
    )
    columns: list[list[Any]] = []
    for name in schema.names:
        if name in image_columns:
            columns.append(list(_extract_images(file, name, workspace)))
            continue
        values = parquet_file.read([name]).column(0).to_pylist()
        feature = features.get(name)
        if isinstance(feature, dict) and "names" in feature:
            class_names = dict(enumerate(feature["names"]))
            values = list(map(class_names.get, values))  # the index -1 marks an unlabeled row
        columns.append(values)
    return [schema.names, *map(list, zip(*columns, strict=True))]


def _find_image_columns(schema: pa.Schema) -> list[str]:
    """Return the columns that are binary, or are structs with the field `bytes`."""
    return [
        field.name
        for field in schema
        if field.type in (pa.binary(), pa.large_binary())
        or (pa.types.is_struct(field.type) and "bytes" in field.type.names)
    ]


def _extract_images(file: Path, column: str, workspace: Workspace) -> Iterator[Path | str]:
    """Yield the path of each image in `column`. A cell without bytes yields the path that it stores."""
    origin = f"{workspace.get_origin(file)}/{column}"
    remaining_bytes = RATIO_EXEMPT_BYTES + MAX_COMPRESSION_RATIO * file.stat().st_size
    batches = parquet.ParquetFile(file).iter_batches(_IMAGE_BATCH_SIZE, columns=[column])
    cells = (cell for batch in batches for cell in batch.column(0).to_pylist())
    for row_number, cell in enumerate(cells, 1):
        content, name = (cell["bytes"], cell.get("path") or "") if isinstance(cell, dict) else (cell, "")
        if not content:
            yield name
            continue
        remaining_bytes -= len(content)
        if remaining_bytes < 0:
            raise ValueError(f"its images exceed {MAX_COMPRESSION_RATIO} times its size")
        yield workspace.store_file(f"{origin}/{row_number}/{name}".rstrip("/"), content)
