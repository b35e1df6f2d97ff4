# Members are listed by priority. The plan takes as many as fit the budget, so a few CPU cores train the first
# ones at small sizes, and GPUs or a long budget also fine-tune the large backbones at the end.
# docs/reference/search-space.md describes every key, and the measurements behind these values.
time_budget: 300
folds: [5, 4, 3, 1]
fallback_sizes: [112, 98, 84, 70, 56]
vote_weights:
  {dino-attention: 2, dino-linear: 0, dino-knn: 0, mobilenet-finetune: 1, dino-base-attention: 3,
   dino-mil: 2, dino-mil-lora: 3,
   effnet-finetune: 2, dino-finetune: 3, dino-base-finetune: 3, convnext-finetune: 3, dino-large-finetune: 3}
members:
  dino-attention: &frozen
    backbone: vit_small_patch14_dinov2.lvd142m
    depths: early
    head: attention
    sizes: [168, 154, 140, 126]
    min_epochs: 5
    epochs: 6
    batch: 16
    refit: true
  # The mil heads take part only if the labels cover whole studies.
  dino-mil: {<<: *frozen, head: mil, batch: 32}
  dino-linear:
    backbone: vit_small_patch14_dinov2.lvd142m
    depths: early
    head: linear
    sizes: [168, 154, 140, 126]
    refit: true
  dino-knn:
    backbone: vit_small_patch14_dinov2.lvd142m
    depths: early
    head: knn
    sizes: [168, 154, 140, 126]
    refit: true
  mobilenet-finetune: &small
    backbone: mobilenetv3_large_100.ra_in1k
    head: finetune
    pooling: attention
    frozen_stages: 3
    sizes: [224, 192, 160]
    augmentation: {bias_field: 0.2, blur: 0.006, resolution: 0.5, noise: 0.03, contrast: 0.2}
    min_epochs: 1.5
    epochs: 10
    refit: true
  dino-mil-lora:
    backbone: vit_small_patch14_dinov2.lvd142m
    depths: early
    head: mil-finetune
    sizes: [224, 168, 126]
    min_epochs: 4
    epochs: 12
    batch: 32
    refit: true
    needs_budget: true
  dino-base-attention:
    backbone: vit_base_patch14_dinov2.lvd142m
    depths: early
    head: attention
    sizes: [224, 210, 196, 182, 168, 154]
    views: 2
    augmentation: &strong
      {rotation: 25, zoom: 0.2, shift: 0.1, gamma: 0.4, contrast: 0.3,
       bias_field: 0.2, blur: 0.006, resolution: 0.5, noise: 0.03}
    min_epochs: 8
    refit: true
  effnet-finetune:
    {<<: *small, backbone: tf_efficientnetv2_b0.in1k, sizes: [224, 192, 160, 128], min_epochs: 4, epochs: 12}
  dino-finetune: &large
    backbone: vit_small_patch14_dinov2.lvd142m
    head: finetune
    pooling: attention
    sizes: [280, 224]
    augmentation: *strong
    min_epochs: 6
    epochs: 20
    weight_averaging: 0.3
    flip_averaging: true
    refit: true
    needs_budget: true
    search:
      trials: 96
      over:
        rate: {low: 2.0e-5, high: 2.0e-4, log: true}
        layer_decay: {low: 0.65, high: 0.95}
        drop_path: {low: 0, high: 0.3}
  dino-base-finetune: {<<: *large, backbone: vit_base_patch14_dinov2.lvd142m, rate: 5.0e-5}
  convnext-finetune:
    <<: *large
    backbone: convnext_tiny.fb_in22k_ft_in1k
    sizes: [256, 224]
    rate: 3.0e-4
    search:
      trials: 96
      over:
        rate: {low: 1.0e-4, high: 1.0e-3, log: true}
        layer_decay: {low: 0.7, high: 1}
        drop_path: {low: 0, high: 0.3}
  dino-large-finetune:
    {<<: *large, backbone: vit_large_patch14_dinov2.lvd142m, rate: 5.0e-5, layer_decay: 0.9}
