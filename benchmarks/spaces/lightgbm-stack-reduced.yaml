extends: lightgbm-stack
time_budget: 600
members:
  inception: {sizes: 96, min_epochs: 0.5}
  xception: {sizes: 96, min_epochs: 0.5, backbone: legacy_xception.untrained}
  efficientnet: {sizes: 96, min_epochs: 0.5, backbone: tf_efficientnet_b7.untrained}
