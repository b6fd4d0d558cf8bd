# Ministral 3 3B Instruct's text model, from its bf16 weights.
defaults:
  - override /quant: auto
  - override /backend: xnnpack
source:
  uri: hf://mistralai/Ministral-3-3B-Instruct-2512-BF16
