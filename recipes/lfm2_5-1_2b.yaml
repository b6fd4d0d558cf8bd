# LFM2.5 1.2B Instruct.
defaults:
  - override /quant: 8da4w
  - override /backend: xnnpack
source:
  uri: hf://LiquidAI/LFM2.5-1.2B-Instruct
