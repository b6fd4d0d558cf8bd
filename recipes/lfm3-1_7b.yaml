# LFM3 1.7B.
defaults:
  - override /quant: 8da4w
  - override /backend: xnnpack
source:
  uri: hf://LiquidAI/LFM3-1.7B
