# LFM3 1.7B.
defaults:
  - override /quant: auto
  - override /backend: xnnpack
source:
  uri: hf://LiquidAI/LFM3-1.7B
