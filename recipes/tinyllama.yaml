# TinyLlama 1.1B Chat.
defaults:
  - override /quant: auto
  - override /backend: xnnpack
source:
  uri: hf://TinyLlama/TinyLlama-1.1B-Chat-v1.0
