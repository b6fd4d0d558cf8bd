# Phi-3 mini, with its context of 4,096.
defaults:
  - override /quant: auto
  - override /backend: xnnpack
source:
  uri: hf://microsoft/Phi-3-mini-4k-instruct
