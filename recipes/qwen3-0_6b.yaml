# Qwen3 0.6B.
defaults:
  - override /quant: auto
  - override /backend: xnnpack
source:
  uri: hf://Qwen/Qwen3-0.6B
quant:
  classifier: {bits: 8} # the same bytes as the tied embedding, so the table is stored once
