# "Explainable Hybrid Deep Learning Framework Integrating MobileNetV2, EfficientNetV2B0, and KNN for
# MRI-Based Brain Tumor Classification": KNN on the concatenated features of two frozen networks.
time_budget: null
folds: 1
holdout: 0.2  # with the default test_share, this gives a 64/16/20 train/validation/test split
members:
  knn:
    backbone: [mobilenetv2_100.ra_in1k, tf_efficientnetv2_b0.in1k]
    head: knn
    depths: last
    neighbours: 5
    standardise: false
    views: 2  # the original image and an augmented one; the paper gives no number
    augmentation: {rotation: 10, shift: 0.1, zoom: 0.1, gamma: 0, brightness: 0.2, contrast: 0.15}
    auxiliary:
      optimiser: adam
      schedule: constant
      rate: 1.0e-3
      weight_decay: 0
      dropout: 0.5
      label_smoothing: 0
      batch: 32
      epochs: 50
      patience: 5
    search:
      trials: 6
      over:
        auxiliary.rate: {low: 1.0e-4, high: 1.0e-2, log: true}
        auxiliary.batch: {low: 16, high: 64}
        auxiliary.dropout: {low: 0.3, high: 0.7}
        auxiliary.epochs: {low: 30, high: 100}
fusions: []
