# GPT-2, 124M. It continues a text, and has no chat template.
defaults:
  - override /quant: auto
  - override /backend: xnnpack
source:
  uri: hf://openai-community/gpt2
  revision: 607a30d783dfa663caf39e06633721c8d4cfcd7e
