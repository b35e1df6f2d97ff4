"""Fusions: rules that combine the members' class probabilities into one prediction.

To add a fusion:

1. Create a module in this package with a subclass of `FusionMethod` (see `protocol.py`). `soft_vote.py` is
   the smallest example, `majority.py` defines a new rule, `weighted.py` has parameters that Optuna tunes,
   and `logistic.py` trains a meta-learner by subclassing `StackingMethod`.
2. Import the class in `methods.py` and add it to `FUSION_METHODS`.

A search space can then list the method's `name` under `fusions`. Tuning, nested validation and saving need
no change, and the contract tests in `tests/fusion/test_methods.py` run on every registered method.

This package imports neither torch nor Ray.
"""
