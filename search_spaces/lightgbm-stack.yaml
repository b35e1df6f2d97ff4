# "Explainable Deep Ensemble Meta-Learning Framework for Brain Tumor Classification Using MRI Images":
# three fine-tuned networks, combined by a soft vote or by LightGBM.
time_budget: null
pace: even
folds: 1
holdout: 0.25  # with the default test_share, this gives a 60/20/20 train/validation/test split
data: {drop_exact_copies: true}
members:
  inception: &member
    backbone: inception_v3.tv_in1k
    head: finetune
    optimiser: adam
    schedule: constant
    rate: 1.0e-4
    weight_decay: 1.0e-4  # the paper gives no value for this, nor for the epochs or the trials
    dropout: 0.3
    label_smoothing: 0
    batch: 32
    epochs: 50
    patience: 8
    augmentation: {rotation: 20, vertical_flip: true, shift: 0, zoom: 0.2, gamma: 0, brightness: 0.2}
    search:
      trials: 10
      over:
        rate: {low: 1.0e-5, high: 1.0e-2, log: true}
        batch: [16, 32, 64]
        dropout: {low: 0.1, high: 0.5}
  xception: {<<: *member, backbone: legacy_xception.tf_in1k}
  efficientnet: {<<: *member, backbone: tf_efficientnet_b7.aa_in1k}
fusions: [soft-vote, lightgbm]
trials: {lightgbm: 25}
tuning:
  lightgbm:
    start:  # the best values in the paper
      num_leaves: 50
      learning_rate: 0.0052
      num_iterations: 187
      min_child_samples: 14
      reg_alpha: 0.66
      reg_lambda: 0.95
      subsample: 0.83
      colsample_bytree: 0.77
    over:  # the paper gives no ranges
      num_leaves: {low: 8, high: 100}
      learning_rate: {low: 0.001, high: 0.2, log: true}
      num_iterations: {low: 50, high: 250}
      min_child_samples: {low: 5, high: 50}
      reg_alpha: {low: 0, high: 1}
      reg_lambda: {low: 0, high: 1}
      subsample: {low: 0.5, high: 1}
      colsample_bytree: {low: 0.5, high: 1}
