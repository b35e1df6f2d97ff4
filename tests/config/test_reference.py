"""Checks that docs/reference/search-space.md matches the schema."""

import re

import pytest
import yaml
from pydantic import BaseModel

from tests.processes import REPOSITORY_ROOT
from tumorboard.config.hyperparameter_search import HyperparameterSearch
from tumorboard.config.loading import SHIPPED_SPACES_DIRECTORY, load_space
from tumorboard.config.members import MEMBER_CONFIG_CLASSES
from tumorboard.config.members.fine_tuned import BranchConfig
from tumorboard.config.members.frozen import SoftmaxTrainingConfig
from tumorboard.config.resources import ResourceConfig
from tumorboard.config.search_space import SearchSpace
from tumorboard.data.augmentation import Augmentation
from tumorboard.data.options import DataOptions
from tumorboard.fusion.limits import Limits
from tumorboard.fusion.methods import FUSION_METHODS
from tumorboard.fusion.protocol import Tuning
from tumorboard.models.pretrained import resolve_backbone_name
from tumorboard.ranges import Range

PAGE = (REPOSITORY_ROOT / "docs/reference/search-space.md").read_text()
SECTIONS = dict(re.findall(r"^#+ ([\w-]+)\n(.*?)(?=^#+ |\Z)", PAGE, re.M | re.S))
# The headings of the sections whose tables together list all keys of a class.
HEADINGS_BY_CLASS = {
    SearchSpace: ["Space"],
    ResourceConfig: ["Resources"],
    DataOptions: ["Data"],
    Limits: ["Limits"],
    Augmentation: ["Augmentation"],
    HyperparameterSearch: ["Search"],
    Range: ["Range"],
    Tuning: ["Tuning"],
    BranchConfig: ["Network", "Branch"],
    SoftmaxTrainingConfig: ["Training", "softmax"],
    MEMBER_CONFIG_CLASSES["linear"]: ["Member", "Frozen", "linear"],
    MEMBER_CONFIG_CLASSES["knn"]: ["Member", "Frozen", "knn"],
    MEMBER_CONFIG_CLASSES["softmax"]: ["Member", "Frozen", "Training", "softmax"],
    MEMBER_CONFIG_CLASSES["attention"]: ["Member", "Frozen", "Training", "attention"],
    MEMBER_CONFIG_CLASSES["finetune"]: ["Member", "Network", "Training", "Tuned", "finetune"],
    MEMBER_CONFIG_CLASSES["mil"]: ["Member", "Frozen", "Training", "attention", "mil"],
    MEMBER_CONFIG_CLASSES["mil-finetune"]: [
        "Member",
        "Network",
        "Training",
        "Tuned",
        "finetune",
        "mil",
        "mil-finetune",
    ],
    MEMBER_CONFIG_CLASSES["joint"]: ["Member", "Training", "Tuned", "joint"],
}


def get_default(field):
    """Return the default of a pydantic `field` in the form that the page shows."""
    if field.is_required():
        return "required"
    value = field.get_default(call_default_factory=True)
    if isinstance(value, BaseModel):
        return {}
    return list(value) if isinstance(value, tuple) else value


def test_every_head_has_a_section():
    assert set(MEMBER_CONFIG_CLASSES.values()) <= set(HEADINGS_BY_CLASS)


@pytest.mark.parametrize("settings_class", HEADINGS_BY_CLASS, ids=lambda cls: cls.__name__)
def test_documented_keys_and_defaults_match_the_schema(settings_class):
    text = "".join(SECTIONS[heading] for heading in HEADINGS_BY_CLASS[settings_class])
    rows = re.findall(r"^\| `(\w+)` \| (?:`(.*?)` )?\|", text, re.M)
    documented = {key: yaml.safe_load(value or "required") for key, value in rows}
    assert documented == {key: get_default(field) for key, field in settings_class.model_fields.items()}


def test_every_shipped_space_is_documented():
    assert all(f"`{file.stem}`" in SECTIONS["Spaces"] for file in SHIPPED_SPACES_DIRECTORY.glob("*.yaml"))


def test_every_fusion_is_documented_with_its_trial_count():
    rows = re.findall(r"^\| `([\w-]+)` \|.*\| (\d*) ?\|$", SECTIONS["Fusions"], re.M)
    documented = {name: int(trial_count or 0) for name, trial_count in rows}
    assert documented == {name: method.default_trial_count for name, method in FUSION_METHODS.items()}


def test_every_fusion_hyperparameter_is_documented():
    names = {name for method in FUSION_METHODS.values() for name in getattr(method, "hyperparameters", {})}
    assert names
    assert all(f"`{name}`" in SECTIONS["Tuning"] for name in names)


def test_documented_example_loads(tmp_path):
    (tmp_path / "example.yaml").write_text(re.search(r"```yaml\n(.*?)```", PAGE, re.S)[1])
    space = load_space(str(tmp_path / "example.yaml"), {}, resolve_backbone=resolve_backbone_name)
    assert space.members["resnet"].search.trial_count == 12
