# Phi-4-mini Instruct.
defaults:
  - override /quant: auto
  - override /backend: xnnpack
source:
  uri: hf://microsoft/Phi-4-mini-instruct
quant:
  classifier: {bits: 8} # the same bytes as the tied embedding, so the table is stored once
