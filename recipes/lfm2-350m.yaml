# LFM2 350M.
defaults:
  - override /quant: auto
  - override /backend: xnnpack
source:
  uri: hf://LiquidAI/LFM2-350M
