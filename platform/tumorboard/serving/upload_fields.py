"""The form fields of every route that takes files. Their descriptions are part of the OpenAPI schema."""

from typing import Annotated

from fastapi import Depends, File, Form, HTTPException, UploadFile
from pydantic import StringConstraints, TypeAdapter, ValidationError

from tumorboard.data.covariates import CovariateValues
from tumorboard.data.decoder import SUPPORTED_FORMATS
from tumorboard.serving.messages import Upload

MAX_COVARIATES_LENGTH = 10_000
MAX_SERIES_COUNT = 16
MAX_SERIES_LENGTH = 200

_COVARIATES_ADAPTER = TypeAdapter(dict[str, str | bool | int | float | None])


async def read_uploads(
    file: Annotated[list[UploadFile], File(description=f"{SUPPORTED_FORMATS} files, or zips of them.")],
    covariates: Annotated[
        str | None,
        Form(
            max_length=MAX_COVARIATES_LENGTH,
            description='Covariates as a JSON object, such as {"age": 54}. They are not logged.',
        ),
    ] = None,
    series: Annotated[
        list[Annotated[str, StringConstraints(max_length=MAX_SERIES_LENGTH)]] | None,
        Form(
            max_length=MAX_SERIES_COUNT,
            description="A DICOM series to use, or the series of a sequence, as in T1c=stealth.",
        ),
    ] = None,
) -> list[Upload]:
    """Read the content of each `file` into memory, and give it the request's other fields."""
    try:
        values: CovariateValues = _COVARIATES_ADAPTER.validate_json(covariates or "{}")
    except ValidationError:
        raise HTTPException(
            422, 'covariates must be a JSON object, such as {"age": 54, "sex": "F"}.'
        ) from None
    selectors = tuple(filter(None, series or ())) or None
    return [Upload(item.filename, await item.read(), values, selectors) for item in file]


UploadFields = Annotated[list[Upload], Depends(read_uploads)]
