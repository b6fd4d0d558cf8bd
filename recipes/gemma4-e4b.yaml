# Gemma 4 E4B's text model.
defaults:
  - override /quant: auto
  - override /backend: xnnpack
source:
  uri: hf://google/gemma-4-E4B-it
quant:
  embedding: {bits: 4} # the layers' own tables hold half of all weights
