# Gemma 3 4B's text model. The repository is gated.
defaults:
  - override /quant: auto
  - override /backend: xnnpack
source:
  uri: hf://google/gemma-3-4b-it
