"""`python -m midspan` is the `midspan` command."""

from midspan.cli.main import main

if __name__ == "__main__":
    main()
