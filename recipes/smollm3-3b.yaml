# SmolLM3 3B.
defaults:
  - override /quant: auto
  - override /backend: xnnpack
source:
  uri: hf://HuggingFaceTB/SmolLM3-3B
  revision: fcdab600285a1a9288ed2b08a38e2499bb9cca79
