# LFM2.5 350M.
defaults:
  - override /quant: 8da4w
  - override /backend: xnnpack
source:
  uri: hf://LiquidAI/LFM2.5-350M
