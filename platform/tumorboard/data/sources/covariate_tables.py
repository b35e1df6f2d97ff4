"""Gives the cases that are predicted their covariates, from a mapping or from a table with a row per scan."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import filterfalse
from pathlib import Path

from tumorboard.data.cases import Case
from tumorboard.data.covariates import CovariateValues
from tumorboard.data.options import ColumnNames
from tumorboard.data.sources.table_cells import is_missing, parse_attribute
from tumorboard.data.sources.table_headers import MissingHeaderError, load_label_table
from tumorboard.data.sources.workspace import Workspace
from tumorboard.errors import TumorboardError

CovariateSource = CovariateValues | str | os.PathLike[str]  # values for all scans, or a table's location


class CovariateLookup:
    """Finds each case's values of the covariates `names`. `path_column` is `data.columns.path`."""

    def __init__(
        self, source: CovariateSource, names: Sequence[str], path_column: str | None, workspace: Workspace
    ) -> None:
        self._source = source
        self._values_by_path: dict[Path, CovariateValues] = {}
        if not isinstance(source, Mapping):
            self._read_table(workspace.materialize_source(source), names, path_column, workspace)

    def add_covariates(self, case: Case) -> Case:
        """Return `case` with the values of its first file, or of the nearest directory that contains it."""
        if isinstance(self._source, Mapping):
            return replace(case, covariates=dict(self._source))
        if isinstance(file := case.slices[0].stored_slice.source, Path):
            for path in (file, *file.absolute().parents):
                if (values := self._values_by_path.get(path.resolve())) is not None:
                    return replace(case, covariates=values)
        raise TumorboardError(
            f"{os.fspath(self._source)} has no row for {case.name or 'an image without a path'}. Paths are "
            "relative to the table's directory."
        )

    def _read_table(
        self, file: Path, names: Sequence[str], path_column: str | None, workspace: Workspace
    ) -> None:
        message = f"{file.name} needs a header row with the columns path, {', '.join(names)}."
        try:
            # The table has no labels, so a covariate's column identifies its header.
            table = load_label_table(file, ColumnNames(path=path_column, label=names[0]), workspace, {})
        except MissingHeaderError:
            raise TumorboardError(message) from None
        columns = table.find_attribute_columns(names)
        if not set(names) <= set(columns):
            raise TumorboardError(message)
        cells_by_name = {name: table.get_cells(columns[name]) for name in names}
        path_columns = table.sequence_columns.paths.values() or [table.columns["path"]]
        for index, path_cells in enumerate(zip(*map(table.get_cells, path_columns), strict=True)):
            row_number, row = table.rows[index]
            values = {name: parse_attribute(cells[index]) for name, cells in cells_by_name.items()}
            if not any(path_cells) or any(row[len(table.header) :]):
                raise TumorboardError(
                    f"{file.name}, row {row_number}: it has no path, or more cells than the header."
                )
            for path_cell in filterfalse(is_missing, path_cells):
                path = workspace.resolve_path(path_cell, file.parent).resolve()
                if self._values_by_path.setdefault(path, values) != values:
                    raise TumorboardError(
                        f"{file.name}, row {row_number}: an earlier row has other values for {path_cell}. "
                        "Remove one row."
                    )
