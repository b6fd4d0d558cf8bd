# Llama 3.1 8B Instruct. Gated: accept its licence on the hub, and set HF_TOKEN.
defaults:
  - override /quant: auto
  - override /backend: xnnpack
source:
  uri: hf://meta-llama/Llama-3.1-8B-Instruct
