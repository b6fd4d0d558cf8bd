# Qwen3.5 2B's text model.
defaults:
  - override /quant: 8da4w
  - override /backend: xnnpack
source:
  uri: hf://Qwen/Qwen3.5-2B
