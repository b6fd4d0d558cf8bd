# Gemma 3 1B. The repository is gated.
defaults:
  - override /quant: auto
  - override /backend: xnnpack
source:
  uri: hf://google/gemma-3-1b-it
