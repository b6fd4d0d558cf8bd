# Qwen3 1.7B.
defaults:
  - override /quant: auto
  - override /backend: xnnpack
source:
  uri: hf://Qwen/Qwen3-1.7B
quant:
  classifier: {bits: 8} # the same bytes as the tied embedding, so the table is stored once
