# Qwen2.5 1.5B Instruct.
defaults:
  - override /quant: auto
  - override /backend: xnnpack
source:
  uri: hf://Qwen/Qwen2.5-1.5B-Instruct
quant:
  classifier: {bits: 8} # the same bytes as the tied embedding, so the table is stored once
