# Granite 4.0 350M, the one with attention layers only.
defaults:
  - override /quant: auto
  - override /backend: xnnpack
source:
  uri: hf://ibm-granite/granite-4.0-350m
  revision: bd8a1497065c0d6ba1ef19af6b0d2b14bacf71c2
