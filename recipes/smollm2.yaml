# SmolLM2-135M-Instruct: a small chat model, and the demo.
defaults:
  - override /quant: auto
  - override /backend: xnnpack
source:
  uri: hf://HuggingFaceTB/SmolLM2-135M-Instruct
  revision: 12fd25f77366fa6b3b4b768ec3050bf629380bac
quant:
  classifier: {bits: 8} # the same bytes as the tied embedding, so the table is stored once
