"""The route of a model that has a family: its graph is quantized, compiled by part, and linked."""
