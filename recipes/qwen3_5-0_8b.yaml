# Qwen3.5 0.8B's text model.
defaults:
  - override /quant: auto
  - override /backend: xnnpack
source:
  uri: hf://Qwen/Qwen3.5-0.8B
