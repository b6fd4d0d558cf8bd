"""A model as plain data: operations, states, roles and rewrites. Nothing here imports torch."""
