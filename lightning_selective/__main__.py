import sys

from lightning_selective.cli import main

if __name__ == "__main__":
    sys.exit(main())
