# Mistral 7B Instruct v0.3.
defaults:
  - override /quant: auto
  - override /backend: xnnpack
source:
  uri: hf://mistralai/Mistral-7B-Instruct-v0.3
