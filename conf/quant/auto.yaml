# Another file of this folder, chosen for the model and the backend. `edgemake check` says which.
scheme: auto
