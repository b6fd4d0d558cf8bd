# 8da4w by the strongest method, which calibrates and takes minutes.
# budget_mb sets the file's size, in place of budget_share.
scheme: 8da4w
group_size: 32
method: guided
embedding: {bits: 8}
classifier: {bits: 8} # a tied table is then stored once
budget_share: 0.04 # for the columns that lose most
