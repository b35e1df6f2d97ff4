extends: llm-report
time_budget: 600
members:
  mobilenet: &small {sizes: 112}
  efficientnet: *small
  resnet: *small
  densenet: *small
