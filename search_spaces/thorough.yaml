# The default space's smaller members with more views and searched hyperparameters, plus one member of each
# kind that the five papers use.
extends: default
time_budget: 3600
pace: even
folds: [5, 4, 3]
members:
  mobilenet-finetune: null
  dino-finetune: null
  dino-base-finetune: null
  convnext-finetune: null
  dino-large-finetune: null
  dino-attention:
    sizes: &sizes [224, 196, 168, 140, 112]
    views: 3
    augmentation:
      {rotation: 25, zoom: 0.2, shift: 0.1, gamma: 0.4, contrast: 0.3,
       bias_field: 0.2, blur: 0.006, resolution: 0.5, noise: 0.03}
    min_epochs: 8
    epochs: 10
    batch: 32
    search:
      trials: 12
      over:
        rate: {low: 5.0e-4, high: 5.0e-3, log: true}
        dropout: {low: 0, high: 0.5}
        class_weights: [null, balanced]
  dino-mil: {sizes: *sizes, min_epochs: 8, epochs: 10}
  dino-linear: {sizes: *sizes}
  dino-knn: {sizes: *sizes}
  effnet-finetune:
    search:
      trials: 8
      over:
        rate: {low: 1.0e-4, high: 3.0e-3, log: true}
        batch: [16, 32]
        optimiser: [adamw, adamax]
        augmentation.rotation: {low: 0, high: 25}
  effnet-linear: &frozen-effnet
    backbone: tf_efficientnetv2_b0.in1k
    head: linear
    sizes: [224, 160, 96]
  effnet-attention: {<<: *frozen-effnet, head: attention}
  pair-knn:
    backbone: [mobilenetv2_100.ra_in1k, tf_efficientnetv2_b0.in1k]
    head: knn
    depths: last
  frozen-softmax:
    backbone: densenet121.ra_in1k
    head: softmax
    depths: last
    class_weights: balanced
  grey-finetune:
    backbone: efficientnet_b0.ra_in1k
    head: finetune
    grey: true
    sizes: [224, 160]
  joint:
    head: joint
    weights: learned
    sizes: [224, 160]
    branches:
      effnet: {backbone: tf_efficientnetv2_b0.in1k, frozen_stages: 3}
      cnn: {backbone: attention_cnn, start: 0.3}
fusions: [best-single, soft-vote, majority-vote, greedy, weighted, class-weighted, logistic, lightgbm]
