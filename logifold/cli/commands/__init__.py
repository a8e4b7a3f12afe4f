"""One module per command, each with `ARGUMENTS`, `Settings` and `main`. Heavy imports wait for `main`."""
