# Five frozen members and no time budget, so that every cluster does the same work.
extends: default
time_budget: null
folds: 4
members:
  dino-base-attention: null
  mobilenet-finetune: null
  effnet-finetune: null
  effnet-linear: {backbone: tf_efficientnetv2_b0.in1k, head: linear}
  effnet-attention: {backbone: tf_efficientnetv2_b0.in1k, head: attention}
