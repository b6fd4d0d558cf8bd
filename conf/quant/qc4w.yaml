# int8 activations times int4 weights with one scale a row. Without calibration it loses much.
scheme: qc4w
method: mse
embedding: {bits: 8}
