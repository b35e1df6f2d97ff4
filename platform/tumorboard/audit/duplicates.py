"""Detection of duplicate images, including rotated, flipped, cropped, rescaled and recompressed ones.

Keypoint matches propose candidate pairs and align them. The correlation of their fine detail then decides.
"""

import hashlib
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import batched, tee

import cv2
import numpy as np
import pandas as pd
from scipy.cluster.hierarchy import DisjointSet

from tumorboard.audit.keypoints import KeypointIndex, detect_keypoints
from tumorboard.audit.thumbnails import THUMBNAIL_SIZE, downsample_image, extract_fine_detail
from tumorboard.data.parallel import TaskMapper, run_tasks

DETECTION_VERSION = 3  # in the cache keys: increment it when the keypoints or the links change
MIN_DUPLICATE_SIMILARITY = 0.78  # the correlation of fine detail at which two images are linked
MIN_SAME_IMAGE_SIMILARITY = 0.88  # the correlation that adjacent slices do not reach
NEAR_EXACT_SIMILARITY = 0.96
# The largest local difference between two versions of one image, as a fraction of white. A lesion that is
# in only one of them exceeds it.
MAX_SAME_IMAGE_DIFFERENCE = 0.2
MIN_OVERLAP_FRACTION = 0.25
MIN_INLIERS = 6
CANDIDATES_PER_IMAGE = 2  # in each round
MAX_ROUNDS = 6
PAIRS_PER_TASK = 256
COMPARISON_SIZE = 48  # pixels
FOREGROUND_THRESHOLD = 20  # gray levels

# `similarity` is the correlation of fine detail. `is_same` is true if the two rows are certainly one image,
# and false if they could be adjacent slices. `is_flipped` is true if one is the other's mirror image.
DUPLICATE_LINK_DTYPE = np.dtype(
    [
        ("first", np.int64),
        ("second", np.int64),
        ("similarity", np.float32),
        ("is_same", bool),
        ("is_flipped", bool),
    ]
)
_NO_MATCH = (0.0, 1.0)  # as (similarity, difference)

CandidatePair = tuple[int, int, bool]  # two rows, and whether one is flipped


def find_duplicates(
    thumbnails: np.ndarray, keypoints: np.ndarray | None = None, map_tasks: TaskMapper | None = None
) -> np.ndarray:
    """Return links of `DUPLICATE_LINK_DTYPE` that connect each group of duplicates, not all of its pairs.

    Blank images get no links. `keypoints` is `detect_keypoints(thumbnails)`, computed here if omitted.
    `map_tasks` spreads the work over other nodes, with the same result.

    An image's best matches are its closest duplicates, which mask the more distant ones. So the search runs
    in rounds: each group that grew queries again through one of its images, for matches outside the group.
    """
    image_count = len(thumbnails)
    links, distinct_rows = _find_exact_duplicates(thumbnails)
    if keypoints is None:
        keypoints = detect_keypoints(thumbnails, map_tasks)
    index = KeypointIndex(keypoints[np.isin(keypoints["row"], distinct_rows)], image_count)
    disjoint_set = DisjointSet(range(image_count))
    is_query = np.ones(image_count, bool)
    compared_pairs = set()

    def register_pair(candidate: CandidatePair) -> bool:
        """Record `candidate` as compared, or return False if it needs no comparison."""
        first, second, is_flipped = candidate
        pair = (min(first, second), max(first, second), is_flipped)
        if pair in compared_pairs or disjoint_set.connected(first, second):
            return False
        compared_pairs.add(pair)
        return True

    rng = np.random.default_rng(0)
    for _ in range(MAX_ROUNDS):
        groups = np.array([disjoint_set[row] for row in range(image_count)], np.int32)
        # Later rounds have too few queries to be worth sending all descriptors.
        matches = index.find_nearest_images(is_query, groups, map_tasks if is_query.all() else None)
        candidates, compared = tee(filter(register_pair, select_candidate_pairs(matches, groups)))
        scores = _score_candidates(candidates, thumbnails, index, map_tasks)
        merged_rows = []
        for (similarity, difference), (first, second, is_flipped) in zip(scores, compared, strict=True):
            if similarity >= MIN_DUPLICATE_SIMILARITY and disjoint_set.merge(first, second):
                merged_rows.append(first)
                is_same = similarity >= MIN_SAME_IMAGE_SIMILARITY and difference <= MAX_SAME_IMAGE_DIFFERENCE
                links.append((first, second, similarity, is_same, is_flipped))
        if not merged_rows:
            break
        is_query[:] = False
        for root in sorted({disjoint_set[row] for row in merged_rows}):
            is_query[rng.choice(sorted(disjoint_set.subset(root)))] = True
    return np.array(links, DUPLICATE_LINK_DTYPE)


def select_candidate_pairs(matches: np.ndarray, groups: np.ndarray) -> Iterator[CandidatePair]:
    """Select for each query image the `groups` that match at least two, and the most, of its keypoints.

    `matches` is the output of `KeypointIndex.find_nearest_images`. Each selected group is represented by its
    image with the most matches.

    Returns:
        (query row, matched row, whether it is flipped), in descending order of the group's match count.
    """
    votes = pd.DataFrame(matches, columns=["first", "second", "is_flipped"]).value_counts().reset_index()
    votes["group"] = groups[votes["second"]]
    votes["group_count"] = votes.groupby(["first", "group"])["count"].transform("sum")
    pairs = votes[votes["group_count"] >= 2].drop_duplicates(["first", "group"])
    pairs = pairs.sort_values("group_count", ascending=False, kind="stable")
    pairs = pairs.groupby("first").head(CANDIDATES_PER_IMAGE)
    return zip(
        pairs["first"].tolist(), pairs["second"].tolist(), (pairs["is_flipped"] == 1).tolist(), strict=True
    )


def hash_thumbnail(thumbnail: np.ndarray) -> bytes:
    """Return the SHA-1 digest of the pixels."""
    return hashlib.sha1(thumbnail.tobytes()).digest()


def compare_pairs(pairs: Iterable[tuple[np.ndarray, ...]]) -> list[tuple[float, float]]:
    """Return the similarity and difference of each pair: two thumbnails and their keypoints' positions."""
    return [_compare_thumbnails(*pair) for pair in pairs]


def _score_candidates(
    candidates: Iterable[CandidatePair],
    thumbnails: np.ndarray,
    index: KeypointIndex,
    map_tasks: TaskMapper | None,
) -> Iterator[tuple[float, float]]:
    """Yield each candidate's scores. Locally it takes one at a time, so that a link saves later work."""
    images = np.asarray(thumbnails)
    pairs = (
        (images[first], images[second], *index.match_positions(first, second, is_flipped))
        for first, second, is_flipped in candidates
    )
    batches = batched(pairs, PAIRS_PER_TASK if map_tasks else 1, strict=False)
    for scores in run_tasks((partial(compare_pairs, batch) for batch in batches), map_tasks):
        yield from scores


def _find_exact_duplicates(
    thumbnails: np.ndarray,
) -> tuple[list[tuple[int, int, float, bool, bool]], np.ndarray]:
    """Return the links between identical non-blank thumbnails, and the first row of each distinct one."""
    first_row_by_hash: dict[bytes, int] = {}
    links = []
    for row, thumbnail in enumerate(thumbnails):
        if thumbnail.any():
            first_row = first_row_by_hash.setdefault(hash_thumbnail(thumbnail), row)
            if first_row != row:
                links.append((first_row, row, 1.0, True, False))
    return links, np.array(list(first_row_by_hash.values()), np.int64)


def _compare_thumbnails(
    first: np.ndarray, second: np.ndarray, first_positions: np.ndarray, second_positions: np.ndarray
) -> tuple[float, float]:
    """Align two thumbnails by the positions of their matched keypoints, and compare them.

    Returns:
        The correlation of fine detail and the largest local difference. The difference is computed only if
        the correlation reaches `MIN_SAME_IMAGE_SIMILARITY`, and is 1 otherwise.
    """
    transform = _estimate_transform(second_positions, first_positions)
    if transform is None:
        return _NO_MATCH
    shape = (THUMBNAIL_SIZE, THUMBNAIL_SIZE)
    reference = downsample_image(first, COMPARISON_SIZE)
    warped = cv2.warpAffine(second, transform, shape, borderMode=cv2.BORDER_REPLICATE)
    aligned = downsample_image(warped, COMPARISON_SIZE)
    coverage = cv2.warpAffine(np.ones_like(second), transform, shape)
    is_covered = downsample_image(coverage, COMPARISON_SIZE) > 0.99
    # The background is excluded: one duplicate may have noise there, or the black corners of a rotation.
    is_foreground = np.minimum(cv2.blur(reference, (3, 3)), cv2.blur(aligned, (3, 3))) > FOREGROUND_THRESHOLD
    mask = is_covered & is_foreground
    if is_covered.mean() < MIN_OVERLAP_FRACTION or mask.mean() < MIN_OVERLAP_FRACTION / 2:
        return _NO_MATCH
    reference_detail = extract_fine_detail(reference, noise_floor=1)[mask]
    aligned_detail = extract_fine_detail(aligned, noise_floor=1)[mask]
    norm_product = np.sqrt((reference_detail @ reference_detail) * (aligned_detail @ aligned_detail) + 1e-6)
    similarity = float(reference_detail @ aligned_detail / norm_product)
    if similarity < MIN_SAME_IMAGE_SIMILARITY:
        return similarity, 1.0
    return similarity, _compute_max_difference(reference, aligned, mask)


def _estimate_transform(source_positions: np.ndarray, target_positions: np.ndarray) -> np.ndarray | None:
    """Return the affine matrix [2, 3] that RANSAC finds, or None if it has few inliers or extreme scaling."""
    if len(target_positions) < MIN_INLIERS:
        return None
    transform, inliers = cv2.estimateAffine2D(
        source_positions, target_positions, ransacReprojThreshold=2, maxIters=300
    )
    if transform is None or inliers.sum() < MIN_INLIERS:
        return None
    max_scale, min_scale = np.linalg.svd(transform[:, :2], compute_uv=False)
    return transform if min_scale > 0.4 and max_scale < min(2.5, 2 * min_scale) else None


def _compute_max_difference(reference: np.ndarray, aligned: np.ndarray, mask: np.ndarray) -> float:
    """Return the largest 3 x 3 mean difference in `mask` after histogram matching, as a fraction of white."""
    differences = np.zeros_like(reference)
    differences[mask] = reference[mask] - np.sort(reference[mask])[aligned[mask].argsort().argsort()]
    interior = cv2.erode(mask.astype(np.uint8), np.ones((3, 3), np.uint8))
    return float(np.abs(cv2.blur(differences * interior, (3, 3))).max() / 255)
