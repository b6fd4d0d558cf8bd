# llama2.c's largest model of TinyStories.
defaults:
  - override /quant: auto
  - override /backend: xnnpack
source:
  uri: hf://karpathy/tinyllamas/stories110M.pt
  tokenizer: hf://TinyLlama/TinyLlama-1.1B-Chat-v1.0/tokenizer.model # Llama 2's
quant:
  classifier: {bits: 8} # the same bytes as the tied embedding, so the table is stored once
metadata:
  eos_ids: [1, 2] # a story ends where the next one's BOS comes
