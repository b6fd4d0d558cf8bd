# Gemma 3 270M. The repository is gated.
defaults:
  - override /quant: auto
  - override /backend: xnnpack
source:
  uri: hf://google/gemma-3-270m-it
