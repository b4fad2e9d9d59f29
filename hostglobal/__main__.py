import sys

from hostglobal.cli import main

sys.exit(main())
