# LFM2 700M.
defaults:
  - override /quant: auto
  - override /backend: xnnpack
source:
  uri: hf://LiquidAI/LFM2-700M
