"""The ways from a source to a model file. Each gives the pipeline the same few things."""
