"""Records the size and settings with which a member starts, so that a resumed search continues with them."""

from collections.abc import Mapping

from tumorboard.cluster.fine_tuning import CANCELLED_FILE
from tumorboard.config.members import AnyMemberConfig
from tumorboard.runs.run import Run
from tumorboard.training.folds import MemberInProgress

START_FILE = "start.json"  # in the member's subdirectory of the run's work directory


def record_member_start(run: Run, name: str, config: AnyMemberConfig, size: int) -> MemberInProgress:
    """Store the choice for the member `name`, before any of its work is done."""
    member = MemberInProgress(name, config.with_values({}), size, run.work_directory)
    content = {"size": size, "settings": member.config.model_dump(mode="json")}
    (run.work_directory / name).write_json(START_FILE, content)
    member.directory.remove(CANCELLED_FILE)  # an interrupted search may have left it
    return member


def read_started_members(run: Run, configs: Mapping[str, AnyMemberConfig]) -> dict[str, MemberInProgress]:
    """Return the members of `configs` that have started, with their searched or reduced settings."""
    members = {}
    for name in run.work_directory.list_names():
        if name in configs and (run.work_directory / name).exists(START_FILE):
            content = (run.work_directory / name).read_json(START_FILE)
            config = configs[name].with_values(content["settings"])
            members[name] = MemberInProgress(name, config, content["size"], run.work_directory)
    return members
