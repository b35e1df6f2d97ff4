# The same work for each slice, however many there are: one linear head on one small frozen backbone.
time_budget: 3600
folds: 3
members:
  mobilenet-linear: {backbone: mobilenetv3_small_100.lamb_in1k, head: linear, sizes: [128]}
fusions: []
