# Llama 2 7B Chat. Gated: accept its licence on the hub, and set HF_TOKEN.
defaults:
  - override /quant: auto
  - override /backend: xnnpack
source:
  uri: hf://meta-llama/Llama-2-7b-chat-hf
