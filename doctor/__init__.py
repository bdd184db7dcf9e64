"""The checks of `midspan doctor`."""
