"""What the families share: the Llama decoder, and the reading of configs and names."""
