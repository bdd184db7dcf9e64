"""One file for each way to write tool calls. Each lists its variants in `FORMATS`."""
