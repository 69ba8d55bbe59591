"""Private: the subcommands of `tritonark`."""
