import sys

from tests.processes import run_command

SCRIPT = """
import sys
from tumorboard.data import augmentation, class_names, options, splits
print(sorted({"albumentations", "torch"} & sys.modules.keys()))
"""


def test_modules_that_a_search_space_needs_do_not_import_torch():
    assert run_command(sys.executable, "-c", SCRIPT).stdout.strip() == "[]"
