import sys

from tritonark.cli import main

sys.exit(main())
