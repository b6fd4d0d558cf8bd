# Gemma 2 2B. The repository is gated.
defaults:
  - override /quant: auto
  - override /backend: xnnpack
source:
  uri: hf://google/gemma-2-2b-it
