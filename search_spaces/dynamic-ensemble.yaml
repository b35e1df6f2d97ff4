# "Advanced dynamic ensemble framework with explainability driven insights for precision brain tumor
# classification across datasets": three networks that are trained jointly, with scheduled weights.
time_budget: null
folds: 1
holdout: 0.11  # with test_share, this gives an 80/10/10 train/validation/test split
data: {test_share: 0.1}
members:
  ensemble:
    head: joint
    branches:
      efficientnet: {backbone: tf_efficientnet_b5.in1k, rate: 1.0e-4, start: 0.7, step: 0.05, bound: 0.6}
      resnet: {backbone: resnet50.a1_in1k, frozen: true, pooling: max, start: 0.2, step: 0.05, bound: 0.2}
      cnn: {backbone: attention_cnn, pooling: flatten, hidden: 256, start: 0.1, step: 0.05, bound: 0.2}
    softmax_again: true
    class_weights: {glioma: 2, meningioma: 2, pituitary: 3}
    optimiser: adamax
    rate: 1.0e-3
    weight_decay: 1.0e-4  # the paper gives no value
    dropout: 0.5
    label_smoothing: 0
    batch: 16
    epochs: 20
    schedule: plateau
    plateau_factor: 0.2
    patience: 5
    augmentation: {rotation: 20, vertical_flip: true, shift: 0.2, zoom: 0.2, gamma: 0}
fusions: []
