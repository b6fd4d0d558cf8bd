# Gemma 2 2B. The repository is gated.
defaults:
  - override /quant: 8da4w
  - override /backend: xnnpack
source:
  uri: hf://google/gemma-2-2b-it
