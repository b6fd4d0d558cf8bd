# OLMo 2 1B Instruct.
defaults:
  - override /quant: auto
  - override /backend: xnnpack
source:
  uri: hf://allenai/OLMo-2-0425-1B-Instruct
  revision: 48d788eca847d4d7548f375ad03d3c9312f6139e
