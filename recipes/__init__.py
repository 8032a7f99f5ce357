"""Command-line recipes: thin scripts that wire modules, callbacks and data together."""
