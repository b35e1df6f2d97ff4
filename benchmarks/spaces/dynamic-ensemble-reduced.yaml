extends: dynamic-ensemble
time_budget: 600
members:
  ensemble:
    sizes: 96
    branches:
      efficientnet: {backbone: tf_efficientnet_b5.untrained}
