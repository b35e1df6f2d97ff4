time_budget: null
folds: 1
holdout: 0.3
members:
  linear: &frozen
    backbone: mobilenetv3_small_100.lamb_in1k
    head: linear
    sizes: 96
    depths: last
  softmax:
    <<: *frozen
    head: softmax
    batch: 8
    search: {trials: 2, over: {rate: {low: 0.003, high: 0.03, log: true}, optimiser: [adam, adamax]}}
  knn: {<<: *frozen, head: knn, neighbours: 3, auxiliary: {batch: 8}}
  attention: {<<: *frozen, head: attention, width: 8, queries: 2, batch: 8, epochs: 40}
  finetune:
    backbone: plain_cnn
    head: finetune
    sizes: 48
    pooling: max
    frozen_stages: 1
    epochs: 40
    batch: 8
    int8: true
  joint:
    head: joint
    sizes: 48
    grey: true
    epochs: 40
    batch: 8
    int8: true
    weights: learned
    branches:
      attention: {backbone: attention_cnn, pooling: flatten, hidden: 8}
      plain: {backbone: plain_cnn, pooling: max, start: 2}
fusions: [best-single, soft-vote, majority-vote, greedy, weighted, class-weighted, logistic, lightgbm]
trials: {weighted: 2, class-weighted: 2, logistic: 2, lightgbm: 2}
tuning:
  lightgbm:
    start: {num_iterations: 20, min_child_samples: 3}
    over: {num_iterations: {low: 10, high: 30}, min_child_samples: {low: 2, high: 4}}
