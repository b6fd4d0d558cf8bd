# Whisper tiny, 39M. It writes down speech in 99 languages.
source:
  uri: hf://openai/whisper-tiny
  revision: 169d4a4341b33bc18d8881c4b69c2e104e1cc0af
