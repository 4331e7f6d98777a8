import sys

from titan_mxfp8.cli import main

if __name__ == "__main__":
    sys.exit(main())
