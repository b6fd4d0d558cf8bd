# BERT tuned on CoNLL-2003, 108M. It finds people, places and organisations in an English text.
source:
  uri: hf://dslim/bert-base-NER
  revision: d1a3e8f13f8c3566299d95fcfc9a8d2382a9affc
