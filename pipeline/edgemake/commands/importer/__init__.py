"""From an `export_llama` command line or an `export_llm` config to a recipe."""
