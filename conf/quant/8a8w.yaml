# Static int8: activations in ranges found on source.inputs, times int8 weights.
# For convolutions, in a model without a family.
scheme: 8a8w
method: rtn
embedding: {bits: 8}
