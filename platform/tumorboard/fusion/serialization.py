"""Conversion between a `Fusion` and its stored form: the `fusion` object of model.json and extra files.

A rule is stored as its `kind` and its dataclass fields. Rule classes are looked up through the
`rule_class` of the methods in `FUSION_METHODS`, so a new fusion method needs no change here.
"""

from collections.abc import Callable
from dataclasses import asdict, fields
from typing import Any

from tumorboard.fusion.covariate_model import CovariateModel
from tumorboard.fusion.methods import FUSION_METHODS
from tumorboard.fusion.protocol import Fusion, FusionRule
from tumorboard.fusion.study_rule import StudyRule


def serialize_fusion(fusion: Fusion) -> tuple[dict[str, Any], dict[str, bytes]]:
    """Return the `fusion` object of model.json, and the extra files to store beside it by file name."""
    rule_content: dict[str, Any] = {"kind": fusion.rule.kind}
    files = {}
    for field in fields(fusion.rule):
        value = getattr(fusion.rule, field.name)
        if filename := field.metadata.get("filename"):
            files[filename] = value.encode()
        else:
            rule_content[field.name] = value
    content: dict[str, Any] = {
        "members": fusion.members,
        "rule": rule_content,
        "class_weights": fusion.class_weights,
        "study_rule": asdict(fusion.study_rule) if fusion.study_rule else None,
    }
    if fusion.covariate_model:
        content["covariate_model"] = fusion.covariate_model.model_dump()
    return content, files


def deserialize_fusion(content: dict[str, Any], read_file: Callable[[str], bytes]) -> Fusion:
    """Rebuild a fusion from the output of `serialize_fusion`.

    Args:
        content: The `fusion` object of model.json.
        read_file: Returns the content of an extra file, given its name.

    Raises:
        ValueError: No method in `FUSION_METHODS` produces the stored kind of rule.
    """
    study_rule_content = content.get("study_rule")
    return Fusion(
        members=tuple(content["members"]),
        rule=_deserialize_rule(content["rule"], read_file),
        class_weights=_convert_lists_to_tuples(content["class_weights"]),
        study_rule=StudyRule(**_convert_lists_to_tuples(study_rule_content)) if study_rule_content else None,
        covariate_model=CovariateModel(**content["covariate_model"])
        if "covariate_model" in content
        else None,
    )


def _deserialize_rule(content: dict[str, Any], read_file: Callable[[str], bytes]) -> FusionRule:
    rule_classes = {method.rule_class.kind: method.rule_class for method in FUSION_METHODS.values()}
    arguments = _convert_lists_to_tuples(content)
    kind = arguments.pop("kind")
    if kind not in rule_classes:
        raise ValueError(f"unknown fusion rule kind {kind!r}; known kinds: {', '.join(sorted(rule_classes))}")
    for field in fields(rule_classes[kind]):
        if filename := field.metadata.get("filename"):
            arguments[field.name] = read_file(filename).decode()
    return rule_classes[kind](**arguments)


def _convert_lists_to_tuples(value: Any) -> Any:
    """Return a copy of a JSON value with tuples in place of lists, as the frozen dataclasses declare."""
    if isinstance(value, dict):
        return {key: _convert_lists_to_tuples(item) for key, item in value.items()}
    if isinstance(value, list):
        return tuple(map(_convert_lists_to_tuples, value))
    return value
