"""The registry of fusion methods."""

from tumorboard.fusion.best_single import BestSingle
from tumorboard.fusion.boosted_trees import LightGbm
from tumorboard.fusion.class_weighted import ClassWeighted
from tumorboard.fusion.greedy import Greedy
from tumorboard.fusion.logistic import Logistic
from tumorboard.fusion.majority import MajorityVote
from tumorboard.fusion.protocol import FusionMethod
from tumorboard.fusion.soft_vote import SoftVote
from tumorboard.fusion.weighted import Weighted

# Ordered from simplest to most complex: of two fusions with the same score, the earlier one wins.
FUSION_METHODS: dict[str, type[FusionMethod]] = {
    method.name: method
    for method in (
        BestSingle,
        SoftVote,
        MajorityVote,
        Greedy,
        Weighted,
        ClassWeighted,
        Logistic,
        LightGbm,
    )
}
