# Gemma 3 270M. The repository is gated.
defaults:
  - override /quant: 8da4w
  - override /backend: xnnpack
source:
  uri: hf://google/gemma-3-270m-it
