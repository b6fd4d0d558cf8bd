# A network of the project's own. `python train.py` writes the two files of data/.
source:
  uri: data/kws.safetensors
  module: models/kws.py:KeywordSpotter
  inputs: data/samples.npz
gates:
  require: [relative_error<=0.1]
