# The groups of a recipe that names none. Every other default is in the schema.
defaults:
  - quant: auto
  - backend: xnnpack
