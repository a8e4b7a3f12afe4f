"""Each file here registers its operations. `--help` reads them all, so none imports torch at its top."""
