# Llama 3.2 3B Instruct. Gated: accept its licence on the hub, and set HF_TOKEN.
defaults:
  - override /quant: auto
  - override /backend: xnnpack
source:
  uri: hf://meta-llama/Llama-3.2-3B-Instruct
quant:
  classifier: {bits: 8} # the same bytes as the tied embedding, so the table is stored once
