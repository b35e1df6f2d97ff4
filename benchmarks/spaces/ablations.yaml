# The two ablations of the dynamic-ensemble paper. EfficientNet-B0 replaces B5, so that the main branch has
# pretrained weights.
time_budget: null
folds: 1
holdout: 0.2
members:
  cnn-attention: &cnn
    <<: &paper
      sizes: 96
      class_weights: {glioma: 2, meningioma: 2, pituitary: 3}
      optimiser: adamax
      schedule: constant
      weight_decay: 1.0e-4
      dropout: 0.5
      label_smoothing: 0
      augmentation: {rotation: 20, vertical_flip: true, shift: 0.2, zoom: 0.2, gamma: 0}
    head: finetune
    backbone: attention_cnn
    pooling: flatten
    hidden: 256
    epochs: 8
  cnn-plain: {<<: *cnn, backbone: plain_cnn}
  start-721-step-5: &joint
    <<: *paper
    head: joint
    softmax_again: true
    epochs: 3
    branches:
      a: &a {backbone: efficientnet_b0.ra_in1k, rate: 1.0e-4, start: 0.7, step: 0.05, bound: 0.6}
      b: &b {backbone: resnet50.a1_in1k, frozen: true, pooling: max, start: 0.2, step: 0.05, bound: 0.3}
      c: &c {backbone: attention_cnn, pooling: flatten, hidden: 256, start: 0.1, step: 0.05, bound: 0.2}
  start-721-step-0:
    <<: *joint
    branches: {a: {<<: *a, step: 0}, b: {<<: *b, step: 0}, c: {<<: *c, step: 0}}
  start-333-step-5:
    <<: *joint
    branches: {a: {<<: *a, start: 0.34}, b: {<<: *b, start: 0.33}, c: {<<: *c, start: 0.33}}
fusions: []
