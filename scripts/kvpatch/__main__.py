import sys

from kvpatch.cli import main

sys.exit(main())
