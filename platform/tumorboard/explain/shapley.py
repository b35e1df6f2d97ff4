"""Shapley values of a fusion's inputs. A player is a member, its probability of one class, or a covariate."""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from tumorboard.fusion.covariate_model import stack_backgrounds
from tumorboard.fusion.protocol import Fusion
from tumorboard.inference.shap_reference import ShapReference
from tumorboard.settings import Settings

MAX_EXACT_PLAYERS = 8
PERMUTATION_COUNT = 16  # sampled for more players; each permutation is also used in reverse
BACKGROUND_ROW_STRIDE = 5  # the members' weights use only every fifth background row, for speed


# SHAP values and the two outputs whose difference they sum to. A docstring would enter the OpenAPI schema.
class Shap(Settings):
    base: float  # the mean output on the background
    output: float  # the output on this image: `base` plus the sum of `values`
    values: dict[str, float]
    inputs: dict[str, float] | None = None  # for a member its probability, and for a covariate its quantile


def compute_shapley_values(
    evaluate_coalitions: Callable[[np.ndarray], np.ndarray], player_count: int, seed: int = 0
) -> np.ndarray:
    """Return each player's Shapley value: exact for up to MAX_EXACT_PLAYERS players, and sampled for more.

    `evaluate_coalitions` maps a boolean [coalition, player] array to one value per coalition. Exact or not,
    the result sums to the value of the full coalition minus that of the empty one.
    """
    if player_count <= MAX_EXACT_PLAYERS:
        coalitions = (np.arange(2**player_count)[:, None] >> np.arange(player_count) & 1).astype(bool)
        sizes = coalitions.sum(1)
        weights_by_size = np.array(
            [1 / (player_count * math.comb(player_count - 1, size)) for size in range(player_count)] + [0]
        )
        coefficients = np.where(coalitions, weights_by_size[sizes - 1, None], -weights_by_size[sizes, None])
        return evaluate_coalitions(coalitions) @ coefficients
    # Each row holds the position at which each player joins the coalition.
    permutations = np.random.default_rng(seed).random((PERMUTATION_COUNT, player_count)).argsort(1)
    marginal_contributions = [
        np.diff(evaluate_coalitions(positions < np.arange(player_count + 1)[:, None]))[positions]
        for positions in np.concatenate([permutations, player_count - 1 - permutations])
    ]
    return np.mean(marginal_contributions, 0)


def compute_fusion_shapley_values(
    fusion: Fusion,
    member_probabilities: np.ndarray,
    background: np.ndarray,
    target_index: int,
    players: np.ndarray,
    seed: int = 0,
    covariate_codes: np.ndarray | None = None,
) -> tuple[float, np.ndarray]:
    """Return the target's mean probability on `background`, and each player's Shapley value.

    `member_probabilities` is [fold, member, class] for an image, with a leading slice axis for a study.
    `background` is [row, member, class]. `players` is [member, class], and holds the index of the player that
    each probability belongs to. If the fusion reads covariates, each of `covariate_codes` is a player too.
    """
    image_player_count = player_count = int(players.max()) + 1
    covariate_background = None
    if fusion.covariate_model and covariate_codes is not None:
        player_count += len(covariate_codes)
        shape = (len(background), len(covariate_codes))
        covariate_background = np.resize(stack_backgrounds(fusion.covariate_model.covariates), shape)

    slices = member_probabilities.reshape(-1, *member_probabilities.shape[-3:])

    def evaluate_coalitions(coalitions: np.ndarray) -> np.ndarray:
        batches = np.array_split(coalitions, min(len(slices), len(coalitions)))  # limits a study's memory
        return np.concatenate(list(map(evaluate_batch, batches)))

    def evaluate_batch(coalitions: np.ndarray) -> np.ndarray:
        # [slice, coalition, fold, row, member, class], in which absent players take the background's values
        inputs = np.where(coalitions[:, None, None, players], slices[:, None, :, None], background)
        codes = None
        if covariate_codes is not None and covariate_background is not None:
            # A missing value is missing in every coalition, so its Shapley value is 0.
            is_present = coalitions[:, None, None, image_player_count:]
            codes = np.where(is_present | np.isnan(covariate_codes), covariate_codes, covariate_background)
        fused = fusion.fuse_members(inputs, fusion.members, codes)
        return (fusion.study_rule(fused) if fusion.study_rule else fused[0])[..., target_index].mean((1, 2))

    base = float(evaluate_coalitions(np.zeros((1, player_count), bool))[0])
    return base, compute_shapley_values(evaluate_coalitions, player_count, seed)


def get_member_players(member_probabilities: np.ndarray) -> np.ndarray:
    """Return the [member, class] player indices that make each member one player."""
    return np.indices(member_probabilities.shape[1:])[0]


def compute_member_weights(
    fusion: Fusion, member_probabilities: np.ndarray, reference: ShapReference, target_index: int
) -> np.ndarray:
    """Return the members' positive Shapley values, scaled to sum to 1.

    If no member raises the target's probability, return their weights in the fusion instead.
    """
    background = reference.stack_probabilities(fusion.members)[::BACKGROUND_ROW_STRIDE]
    players = get_member_players(member_probabilities)
    fusion = replace(fusion, covariate_model=None)  # a heatmap shows the evidence in the image
    _, values = compute_fusion_shapley_values(fusion, member_probabilities, background, target_index, players)
    values = values.clip(0)
    return values / values.sum() if values.sum() > 1e-9 else np.array(fusion.rule.shares)
