import sys

from pyacrl.cli import main

sys.exit(main())
