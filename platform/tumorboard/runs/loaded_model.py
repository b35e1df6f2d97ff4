"""The model that `tumorboard.load` returns. The command line and the server use it too."""

import logging
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby, islice
from typing import Any, overload

import numpy as np

from tumorboard.data.case_reader import find_cases
from tumorboard.data.cases import Case, preprocess_readable_cases
from tumorboard.data.covariates import CovariateValues
from tumorboard.data.decoder import ScanSource, decode_image
from tumorboard.data.parallel import raise_read_errors
from tumorboard.data.sequences.layout import SequenceLayout
from tumorboard.data.sources.covariate_tables import CovariateLookup, CovariateSource
from tumorboard.data.sources.workspace import Workspace
from tumorboard.errors import TumorboardError
from tumorboard.explain import DEFAULT_TOP_COUNT
from tumorboard.explain.background import load_balanced_background
from tumorboard.explain.explainer import Explainer, ExplanationOptions
from tumorboard.explain.explanation import Explanation
from tumorboard.explain.study_explainer import StudyExplanation, explain_study
from tumorboard.inference.ensemble import Ensemble
from tumorboard.inference.predictions import PredictionResult, StudyPrediction
from tumorboard.runs.run import ModelLocation

DECODE_BATCH_SIZE = 128  # the number of single images that are decoded and held in memory at a time

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Model:
    """Predicts and explains scans.

    An input is the bytes of a file, or the path or S3 URL of a file, a directory or a zip archive.
    """

    ensemble: Ensemble

    @classmethod
    def load(cls, location: ModelLocation) -> Model:
        """Load the model at `location`."""
        return cls(Ensemble.load(location.directory, location.cache_directory))

    @property
    def classes(self) -> tuple[str, ...]:
        """The class names, in the order of the probabilities."""
        return self.ensemble.info.classes

    @cached_property
    def explainer(self) -> Explainer:
        """The ensemble's explainer, which is created on first use."""
        return Explainer(self.ensemble)

    @overload
    def predict(  # type: ignore[overload-overlap]
        self,
        images: ScanSource,
        series: Sequence[str] | None = None,
        covariates: CovariateSource | None = None,
    ) -> Any: ...
    @overload
    def predict(
        self,
        images: Iterable[ScanSource],
        series: Sequence[str] | None = None,
        covariates: CovariateSource | None = None,
    ) -> list[Any]: ...

    def predict(
        self,
        images: ScanSource | Iterable[ScanSource],
        series: Sequence[str] | None = None,
        covariates: CovariateSource | None = None,
    ) -> Any:
        """Return a Prediction for an image, a StudyPrediction for a volume or a series, or a list for a list.

        `series` overrides the DICOM series that the model was trained on, and its item `T1c=TEXT` selects a
        sequence. `covariates` has values by name, which apply to all images, or is the path of a table of
        them. An unreadable image raises TumorboardError.
        """
        if not isinstance(images, str | bytes | os.PathLike):
            return list(self.iter_predictions(images, series, covariates))
        result, *other_results = islice(self.iter_predictions([images], series, covariates), 2)
        if other_results:
            raise TumorboardError(f"{images!s} contains several images or studies. Pass it in a list.")
        return result

    def explain(
        self,
        image: ScanSource,
        method: str | None = None,
        target: str | None = None,
        slice: int | None = None,
        *,
        samples: int | None = None,
        seed: int = 0,
        background: str | os.PathLike[str] | None = None,
        covariates: CovariateValues | None = None,
    ) -> Explanation:
        """Return the evidence in `image` for one class.

        Args:
            image: The scan to explain.
            method: The explanation method; by default the model's default method.
            target: The class to explain; by default the predicted class.
            slice: The slice number, which a volume requires.
            samples: The number of samples or steps of a method that takes several.
            seed: The seed of a method that samples.
            background: Labeled data for SHAP to compare with, in place of each class's mean image.
            covariates: The patient's values by name, for a model that reads covariates.
        """
        path = None if isinstance(image, bytes) else os.fspath(image)
        options = self.build_explanation_options(target, samples, seed, background, covariates)
        if self.ensemble.info.sequences.is_selective:
            with Workspace() as workspace:
                options = replace(options, case=(case := self.read_single_case(image, workspace)))
                pixels = case.get_slice(slice).decode_image()
        else:
            pixels = decode_image(image, frame=slice)
        return self.explainer.explain(pixels, [method], options, path, slice)[0]

    def explain_study(
        self,
        study: ScanSource,
        method: str | None = None,
        target: str | None = None,
        top: int = DEFAULT_TOP_COUNT,
        *,
        samples: int | None = None,
        seed: int = 0,
        background: str | os.PathLike[str] | None = None,
        covariates: CovariateValues | None = None,
    ) -> StudyExplanation:
        """Rank the slices and sequences of `study` by their evidence, and map the `top` slices.

        The model must have been trained on studies. The other arguments are those of `explain`.
        """
        options = self.build_explanation_options(target, samples, seed, background, covariates)
        with Workspace() as workspace:
            case = self.read_single_case(study, workspace, covariates)
            return explain_study(self.explainer, case, [method], options, top)

    def iter_predictions(
        self,
        images: Iterable[ScanSource],
        series: Sequence[str] | None = None,
        covariates: CovariateSource | None = None,
    ) -> Iterator[PredictionResult]:
        """Yield the results of `predict` one by one, so that any number of images fits in memory."""
        with Workspace() as workspace:
            yield from self.classify_cases(self.iter_cases(images, workspace, series, covariates=covariates))

    def iter_cases(
        self,
        images: Iterable[ScanSource],
        workspace: Workspace,
        series: Sequence[str] | None = None,
        errors: list[str] | None = None,
        covariates: CovariateSource | None = None,
    ) -> Iterator[Case]:
        """Yield the images and studies in `images`. They can be decoded while `workspace` is open.

        `errors` receives a message for each unreadable input or file. If it is None, they are raised.
        """
        layout, series = self.resolve_series(series)
        by_study = bool(self.ensemble.fusion.study_rule)
        lookup = self._create_covariate_lookup(covariates or {}, workspace)
        for image in images:
            with _collect_error(errors):
                for case in find_cases(image, workspace, series, by_study, errors=errors, layout=layout):
                    with _collect_error(errors):
                        yield self._check_covariates(lookup.add_covariates(case))

    def resolve_series(self, series: Sequence[str] | None) -> tuple[SequenceLayout, Sequence[str]]:
        """Return the sequences and the DICOM series to select, given the argument `series` of `predict`."""
        info = self.ensemble.info
        if series is None:
            return info.sequences, info.series
        return info.sequences.apply_series_option([series] if isinstance(series, str) else series)

    def read_single_case(
        self, image: ScanSource, workspace: Workspace, covariates: CovariateValues | None = None
    ) -> Case:
        """Return the only case in `image`. Raise TumorboardError if it contains several."""
        case, *other_cases = self.iter_cases([image], workspace, covariates=covariates)
        if other_cases:
            raise TumorboardError(f"{image!s} contains several images or studies. Name one of them.")
        return case

    def classify_cases(
        self, cases: Iterable[Case], errors: list[str] | None = None
    ) -> Iterator[PredictionResult]:
        """Yield a result for each case. Consecutive single images are batched; a study is its own batch.

        `errors` receives a message for each unreadable file. If it is None, they are raised.
        """
        for is_study, consecutive_cases in groupby(cases, lambda case: len(case.slices) > 1):
            while batch := list(islice(consecutive_cases, 1 if is_study else DECODE_BATCH_SIZE)):
                batch_errors = [] if errors is None else errors
                batch, images = preprocess_readable_cases(batch, self.ensemble.preprocessor, batch_errors)
                if errors is None:
                    raise_read_errors(batch_errors)
                if batch:
                    yield from self._classify_batch(batch, np.stack(images))

    def build_explanation_options(
        self,
        target: str | None,
        samples: int | None,
        seed: int,
        background: str | os.PathLike[str] | None,
        covariates: CovariateValues | None = None,
    ) -> ExplanationOptions:
        """Return the options for these arguments of `explain`, with the `background` images loaded."""
        background_images = (
            None
            if background is None
            else load_balanced_background(
                background, self.ensemble.preprocessor, self.ensemble.info.sequences
            )
        )
        return ExplanationOptions(target, samples, seed, background_images, covariates=covariates or {})

    def _create_covariate_lookup(self, source: CovariateSource, workspace: Workspace) -> CovariateLookup:
        options = self.ensemble.info.data_options
        if isinstance(source, Mapping):
            self.ensemble.encode_covariates(source)  # reports an invalid value once, and not for each case
        elif not options.covariates:
            raise TumorboardError(f"The model was trained without covariates, so it can't use {source}.")
        return CovariateLookup(source, options.covariates, options.columns.path, workspace)

    def _check_covariates(self, case: Case) -> Case:
        try:
            self.ensemble.encode_covariates(case.covariates)
        except TumorboardError as error:
            raise TumorboardError(f"{case.name}: {error}") from None
        return case

    def _classify_batch(self, cases: Sequence[Case], images: np.ndarray) -> Iterator[PredictionResult]:
        member_outputs = self.ensemble.member_runner(images, np.arange(len(images)))
        for case, result in zip(cases, self.ensemble.iter_results(member_outputs, cases), strict=True):
            if isinstance(result, StudyPrediction) and result.study and not case.is_complete:
                # The unreadable slice may be the one that shows the tumor.
                logger.warning(
                    "%s has an unreadable file, so only its other slices are predicted.", case.name
                )
                result = result.model_copy(update={"study": None})
            yield result


@contextmanager
def _collect_error(errors: list[str] | None) -> Iterator[None]:
    """Append the message of an input error to `errors`, or raise it if that is None."""
    try:
        yield
    except (TumorboardError, OSError) as error:
        if errors is None:
            raise
        errors.append(str(error))
