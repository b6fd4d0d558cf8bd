"""From compiled parts and weights to a program."""
