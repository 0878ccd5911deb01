"""The parametrizations. `sync` follows other people's code for them."""
