import sys

from fastdeploy.cli import main

sys.exit(main())
