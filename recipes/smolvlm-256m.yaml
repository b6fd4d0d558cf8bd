# SmolVLM 256M Instruct. It answers questions about pictures.
source:
  uri: hf://HuggingFaceTB/SmolVLM-256M-Instruct
  revision: d039ab0d4b9311b617e8ffec1d06c8464364aeb3
