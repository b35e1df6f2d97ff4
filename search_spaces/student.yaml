# `distill` trains only one of these members: the first that is at least five times as fast as the teacher,
# or the last if none is.
time_budget: 300
folds: 1
holdout: 0.15
members:
  student-dino:
    backbone: vit_small_patch14_dinov2.lvd142m
    depths: early
    head: attention
    sizes: [224, 196, 168, 154, 140, 126]
    views: 4
    augmentation: {rotation: 25, zoom: 0.2, shift: 0.1, gamma: 0.4, contrast: 0.3}
    epochs: 20
    min_epochs: 8
  student-effnet: &tuned
    backbone: tf_efficientnetv2_b0.in1k
    head: finetune
    sizes: [224, 192, 160]
    epochs: 20
    min_epochs: 4
    int8: true
  student-mobilenet: {<<: *tuned, backbone: mobilenetv3_small_100.lamb_in1k, sizes: [224, 160, 128]}
fusions: []
