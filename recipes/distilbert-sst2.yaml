# DistilBERT tuned on SST-2, 67M. It tells whether an English text is positive or negative.
source:
  uri: hf://distilbert/distilbert-base-uncased-finetuned-sst-2-english
  revision: 714eb0fa89d2f80546fda750413ed43d93601a13
