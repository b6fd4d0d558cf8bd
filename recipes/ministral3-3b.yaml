# Ministral 3 3B Instruct's text model, from its bf16 weights.
defaults:
  - override /quant: 8da4w
  - override /backend: xnnpack
source:
  uri: hf://mistralai/Ministral-3-3B-Instruct-2512-BF16
