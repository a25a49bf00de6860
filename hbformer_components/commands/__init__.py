"""One module for each subcommand of `hbformer`."""
