# As best, with one 4-bit scale a row. That loses more, and reads a prompt faster.
scheme: qc4w
method: guided
embedding: {bits: 8}
classifier: {bits: 8}
budget_share: 0.08
