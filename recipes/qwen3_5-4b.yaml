# Qwen3.5 4B's text model.
defaults:
  - override /quant: auto
  - override /backend: xnnpack
source:
  uri: hf://Qwen/Qwen3.5-4B
