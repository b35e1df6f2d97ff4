# "Ensemble-based Convolutional Neural Networks for brain tumor classification in MRI": three frozen
# networks, each with a new linear layer, combined by a majority vote.
time_budget: null
pace: even
objective: accuracy
folds: 1
holdout: 0.3
members:
  densenet: &member
    backbone: densenet121.ra_in1k
    head: softmax
    depths: last
    optimiser: adam
    rate: 1.0e-3
    weight_decay: 0
    dropout: 0.3
    label_smoothing: 0
    class_weights: balanced
    batch: 64
    epochs: 15
    schedule: plateau
    plateau_factor: 0.1
    plateau_epochs: 5
    patience: 8  # the paper says "several"
    search:
      method: grid
      prune: false
      over:
        rate: [1.0e-2, 1.0e-3, 1.0e-4]
        batch: [16, 32, 64, 128]
        optimiser: [sgd, adam]
  inception-resnet: {<<: *member, backbone: inception_resnet_v2.tf_in1k}
  vgg: {<<: *member, backbone: vgg16.tv_in1k}
fusions: [majority-vote]
