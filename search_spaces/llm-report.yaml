# "An Explainable AI-Based Ensemble Framework for Brain Tumor MRI Classification and Automated Clinical
# Reporting": four networks fine-tuned on one grayscale channel, of which the best is deployed.
time_budget: null
pace: even
objective: accuracy
folds: 1
holdout: 0.2
members:
  mobilenet: &member
    backbone: mobilenetv3_small_100.lamb_in1k
    head: finetune
    grey: true
    optimiser: adam
    schedule: cyclic
    rate: 1.0e-3  # the paper gives no value for this, nor for the batch size
    weight_decay: 0
    label_smoothing: 0
    class_weights: balanced
    batch: 32
    epochs: 12
    patience: 5
    augmentation: {rotation: 15, shift: 0.1, zoom: 0.1, crop: 0.8, gamma: 0, brightness: 0.2, contrast: 0.2}
  efficientnet: {<<: *member, backbone: efficientnet_b0.ra_in1k}
  resnet: {<<: *member, backbone: resnet50.a1_in1k}
  densenet: {<<: *member, backbone: densenet121.ra_in1k}
fusions: [best-single]
