"""All that follows other people's code: their optimizers, loaders, writes and ties."""
