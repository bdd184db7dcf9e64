"""One file for each way to set reasoning apart. Each lists its variants in `FORMATS`."""
