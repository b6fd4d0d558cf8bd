# LFM2.5 1.2B Instruct.
defaults:
  - override /quant: auto
  - override /backend: xnnpack
source:
  uri: hf://LiquidAI/LFM2.5-1.2B-Instruct
