"""optimum-executorch's own command, for its own Python. It has no task for embeddings, so here
`fill-mask` gets the encoder without a head. The file then neither pools nor normalises."""

if __name__ == "__main__":
    import transformers
    from optimum.commands.optimum_cli import main
    from optimum.exporters.executorch.tasks import masked_lm

    masked_lm.AutoModelForMaskedLM = transformers.AutoModel
    main()
