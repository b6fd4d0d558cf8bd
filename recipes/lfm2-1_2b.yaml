# LFM2 1.2B.
defaults:
  - override /quant: auto
  - override /backend: xnnpack
source:
  uri: hf://LiquidAI/LFM2-1.2B
