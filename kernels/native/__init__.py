"""The native CPU back end: C++ in src/, and the Python that feeds it."""
