# Three heads on one small frozen backbone, for a first look at a dataset.
time_budget: 120
folds: 3
members:
  mobilenet-linear: &mobilenet
    backbone: mobilenetv3_small_100.lamb_in1k
    head: linear
    sizes: [224, 128]
  mobilenet-attention: {<<: *mobilenet, head: attention}
  mobilenet-knn: {<<: *mobilenet, head: knn}
trials: {weighted: 12, class-weighted: 12, lightgbm: 6}
