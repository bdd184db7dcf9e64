"""The back end for Ascend, on torch_npu."""
