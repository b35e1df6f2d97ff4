"""The auxiliary loss through which tumor masks supervise an attention head."""

from torch import Tensor, nn
from torch.nn import functional


class MaskAuxiliaryLoss(nn.Module):
    """Supervises the attention and a per-patch classifier with masks. It is discarded after training."""

    def __init__(self, width: int, class_count: int) -> None:
        super().__init__()
        self.patch_classifier = nn.Linear(width, class_count + 1)  # the extra class is the background

    def forward(self, patches: Tensor, log_attention: Tensor, masks: Tensor, labels: Tensor) -> Tensor:
        """Return the mean loss. An empty mask contributes nothing, since the image may just be unannotated.

        Args:
            patches: [image, row, column, width].
            log_attention: [image, query, patch].
            masks: [image, pixel row, pixel column], from 0 to 255.
            labels: [image].
        """
        grid_size = patches.shape[1], patches.shape[2]
        coverage = functional.adaptive_avg_pool2d(masks / 255, grid_size).flatten(1)
        area = coverage.sum(1, keepdim=True)
        log_probabilities = self.patch_classifier(patches.flatten(1, 2)).float().log_softmax(2)
        label_log_probabilities = log_probabilities.take_along_dim(labels[:, None, None], 2)[..., 0]
        # Only the first query is supervised, so the others can attend to the surrounding tissue.
        tumor_term = coverage / area.clamp_min(1e-6) * (log_attention[:, 0] + label_log_probabilities)
        background_term = (area > 0) * (1 - coverage) * log_probabilities[..., -1]
        return -(tumor_term.sum(1) + background_term.mean(1)).mean()
