# LFM2 1.2B.
defaults:
  - override /quant: 8da4w
  - override /backend: xnnpack
source:
  uri: hf://LiquidAI/LFM2-1.2B
