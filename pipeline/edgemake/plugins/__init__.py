"""Code from outside edgemake: loading it, and finding what it defines."""
