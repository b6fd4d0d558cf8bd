# LFM2 700M.
defaults:
  - override /quant: 8da4w
  - override /backend: xnnpack
source:
  uri: hf://LiquidAI/LFM2-700M
