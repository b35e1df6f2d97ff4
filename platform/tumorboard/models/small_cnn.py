"""The small CNN of "Advanced dynamic ensemble framework with explainability driven insights"."""

from itertools import pairwise

from torch import Tensor, nn

STAGE_WIDTHS = (32, 64, 128, 256)
SMALL_CNN_USES_ATTENTION = {"attention_cnn": True, "plain_cnn": False}  # by backbone name


class ChannelAttention(nn.Module):
    """Scales each channel by a gate that is computed from all channel means."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.gate = nn.Sequential(nn.Linear(width, 256), nn.ReLU(), nn.Linear(256, width), nn.Sigmoid())

    def forward(self, features: Tensor) -> Tensor:
        return features * self.gate(features.mean((2, 3)))[..., None, None]


class SmallCnn(nn.Module):
    """Four convolutional stages behind timm's feature interface.

    The paper's dense layer belongs to the head: set `pooling: flatten` and `hidden: 256`.
    """

    def __init__(self, uses_attention: bool, channel_count: int) -> None:
        super().__init__()
        self.stages = nn.Sequential(
            *(
                nn.Sequential(nn.Conv2d(input_width, output_width, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2))
                for input_width, output_width in pairwise((channel_count, *STAGE_WIDTHS))
            )
        )
        self.feature_info = [{"module": f"stages.{index}"} for index in range(len(STAGE_WIDTHS))]
        self.attention = ChannelAttention(STAGE_WIDTHS[-1]) if uses_attention else nn.Identity()

    def forward_features(self, images: Tensor) -> Tensor:
        return self.attention(self.stages(images))
