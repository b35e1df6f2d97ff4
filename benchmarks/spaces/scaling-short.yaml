# Two members on one small frozen backbone and no time budget, for a short run of `scaling.py nodes`.
time_budget: null
folds: 4
fusions: [greedy]
members:
  dino-attention: {backbone: vit_small_patch14_dinov2.lvd142m, depths: early, head: attention, sizes: 112}
  dino-linear: {backbone: vit_small_patch14_dinov2.lvd142m, depths: early, head: linear, sizes: 112}
