"""Trains a backbone together with its head, on augmented images."""

from contextlib import ExitStack
from typing import cast

import numpy as np
from torch import Tensor, nn

from tumorboard.config.members import FinetuneConfig, MilFinetuneConfig, TunedMemberConfig
from tumorboard.models.backbones import Backbone
from tumorboard.models.heads.attention import AttentionHead
from tumorboard.models.heads.mil import MilHead
from tumorboard.models.heads.protocol import Head
from tumorboard.runtimes.device import DeviceConfig, copy_to_device
from tumorboard.training.bags import BagTraining
from tumorboard.training.batch_augmentation import augment_masks, augment_pixels, draw_parameters
from tumorboard.training.batch_size import choose_batch_size
from tumorboard.training.cuda_graphs import TensorBatch
from tumorboard.training.fold_data import FoldData, TrainingOptions
from tumorboard.training.image_source import ImageSource
from tumorboard.training.loop import TrainingResult, TrainingTask, train_model
from tumorboard.training.mask_loss import MaskAuxiliaryLoss
from tumorboard.training.optimizers import ParameterGroup, create_criterion
from tumorboard.training.recipe import compile_blocks, prepare_network, resolve_recipe


def fine_tune_model(
    config: TunedMemberConfig,
    backbone: Backbone,
    head: Head,
    images: ImageSource,
    data: FoldData,
    options: TrainingOptions,
) -> TrainingResult:
    """Train `backbone` and `head`, which must be on the training device, in place."""
    with ExitStack() as stack:
        task, config = prepare_task(stack, config, backbone, head, images, data, options.device_config)
        return train_model(task, config, data, options)


def prepare_task(
    stack: ExitStack,
    config: TunedMemberConfig,
    backbone: Backbone,
    head: Head,
    images: ImageSource,
    data: FoldData,
    device_config: DeviceConfig,
) -> tuple[TrainingTask, TunedMemberConfig]:
    """Return the task, and `config` with the defaults of the architecture and the device.

    Closing `stack` restores the modules of `backbone` that training replaces.
    """
    device = device_config.device
    batch_size = config.batch or choose_batch_size(backbone, images, len(data.train_indices), device_config)
    recipes, groups = [], []
    branches = zip(config.list_branches(), backbone.networks, head.list_branch_modules(), strict=True)
    for branch, network, classifier in branches:
        recipes.append(recipe := resolve_recipe(config, branch, network))
        groups += stack.enter_context(prepare_network(config, branch, network, recipe))
        groups.append(ParameterGroup(list(classifier.parameters()), max(recipe.rate, recipe.min_head_rate)))
    if config.compile:
        stack.enter_context(compile_blocks(backbone))

    model = nn.ModuleDict({"backbone": backbone, "head": head.train()})
    masks = data.masks if config.uses_masks else None
    if masks is not None:
        model["mask_loss"] = MaskAuxiliaryLoss(cast(AttentionHead, head).width, len(data.classes)).to(device)
    rate = config.rate or max(recipe.rate for recipe in recipes)
    grouped = {parameter for group in groups for parameter in group.parameters}
    ungrouped = [parameter for parameter in model.parameters() if parameter not in grouped]
    groups.append(ParameterGroup(ungrouped, max(rate, recipes[0].min_head_rate)))
    criterion = create_criterion(config, data, device)
    bags = None
    if isinstance(config, MilFinetuneConfig):
        bags = BagTraining(config, batch_size, cast(MilHead, head), criterion, data)

    def load_batch(indices: np.ndarray, generator: np.random.Generator) -> TensorBatch:
        if bags:
            indices = bags.sample_bags(indices, generator)
        parameters = copy_to_device(draw_parameters(config.augmentation, len(indices), generator), device)
        targets, labels = data.get_targets(indices, device), data.get_labels(indices, device)
        batch = images.read_batch(indices), parameters, targets, labels
        return batch if masks is None else (*batch, copy_to_device(masks[indices], device))

    def compute_loss(batch: TensorBatch) -> Tensor:
        pixels, parameters, targets, labels = batch[:4]
        feature_maps = backbone(augment_pixels(config.augmentation, pixels, parameters))
        cam_features = head.compute_cam_features(feature_maps)
        if bags:
            loss = bags.compute_loss(cam_features, targets, labels)
        else:
            loss = criterion(head.compute_logits(cam_features), targets)
        if masks is None:
            return loss
        log_attention = cast(AttentionHead, head).compute_log_attention(cam_features)
        augmented_masks = augment_masks(batch[4], parameters)
        mask_loss = model["mask_loss"](cam_features[0], log_attention, augmented_masks, labels)
        if bags:
            mask_loss = mask_loss + bags.compute_mask_loss(cam_features, augmented_masks)
        return loss + cast(FinetuneConfig, config).mask_weight * mask_loss

    task = TrainingTask(
        model,
        compute_loss,
        lambda indices: head.compute_outputs(backbone(images.read_batch(indices))),
        load_batch,
        head.begin_epoch,
        groups,
        prefetches=not images.is_on_gpu,
        has_static_batches=True,
    )
    clipping = max(recipe.gradient_clipping for recipe in recipes)
    return task, config.model_copy(update={"rate": rate, "batch": batch_size, "gradient_clipping": clipping})
