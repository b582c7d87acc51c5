import sys

from fuseplan.frontends.cli.main import main

sys.exit(main())
