# SmolLM2 360M Instruct.
defaults:
  - override /quant: auto
  - override /backend: xnnpack
source:
  uri: hf://HuggingFaceTB/SmolLM2-360M-Instruct
  revision: a10cc1512eabd3dde888204e902eca88bddb4951
quant:
  classifier: {bits: 8} # the same bytes as the tied embedding, so the table is stored once
