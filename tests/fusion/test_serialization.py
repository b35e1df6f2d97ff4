import json
from dataclasses import dataclass, field
from typing import ClassVar

import pytest

from tumorboard.fusion.average import AverageRule
from tumorboard.fusion.boosted_trees import BoostedTreesRule
from tumorboard.fusion.logistic import LogisticRule
from tumorboard.fusion.majority import MajorityRule
from tumorboard.fusion.methods import FUSION_METHODS
from tumorboard.fusion.protocol import Fusion, FusionMethod
from tumorboard.fusion.serialization import deserialize_fusion, serialize_fusion
from tumorboard.fusion.study_rule import StudyRule


@dataclass(frozen=True)
class CustomRule:
    kind: ClassVar[str] = "custom"

    matrix: tuple[tuple[float, ...], ...]
    source: str = field(metadata={"filename": "custom.txt"})


class CustomMethod(FusionMethod):
    name = "custom"
    rule_class = CustomRule


CUSTOM_FUSION = Fusion(("a", "b"), CustomRule(((1.0, 2.0), (3.0, 4.0)), "text"))


def serialize_to_json_values(fusion):
    content, files = serialize_fusion(fusion)
    return json.loads(json.dumps(content)), files


@pytest.mark.parametrize(
    ("rule", "expected_rule", "expected_files"),
    [
        (
            AverageRule((1.0,), (2.0,), 0.5),
            {"kind": "average", "shares": [1.0], "member_temperatures": [2.0], "temperature": 0.5},
            {},
        ),
        (MajorityRule(1, 0, 0.5), {"kind": "majority", "voters": 1, "leader": 0, "temperature": 0.5}, {}),
        (LogisticRule((1.0,), (2.0,)), {"kind": "logistic", "weights": [1.0], "biases": [2.0]}, {}),
        (BoostedTreesRule("trees"), {"kind": "lightgbm"}, {"lightgbm.txt": b"trees"}),
    ],
)
def test_stored_form_matches_the_model_format(rule, expected_rule, expected_files):
    fusion = Fusion(("a",), rule, (1.0, 3.0), StudyRule(0.15, (0.5, 0.6), (0.0, 0.1)))
    content, files = serialize_to_json_values(fusion)
    assert content == {
        "members": ["a"],
        "rule": expected_rule,
        "class_weights": [1.0, 3.0],
        "study_rule": {"share": 0.15, "scales": [0.5, 0.6], "biases": [0.0, 0.1]},
    }
    assert files == expected_files
    assert deserialize_fusion(content, files.__getitem__) == fusion


def test_registering_a_method_is_enough_to_load_its_rule(monkeypatch):
    monkeypatch.setitem(FUSION_METHODS, CustomMethod.name, CustomMethod)
    content, files = serialize_to_json_values(CUSTOM_FUSION)
    assert deserialize_fusion(content, files.__getitem__) == CUSTOM_FUSION


def test_unregistered_rule_kind_is_rejected_by_name():
    content, files = serialize_to_json_values(CUSTOM_FUSION)
    with pytest.raises(ValueError, match="unknown fusion rule kind 'custom'"):
        deserialize_fusion(content, files.__getitem__)
