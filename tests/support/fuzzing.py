"""How long the fuzz tests run."""

import os

SCALE = int(os.environ.get("FORERUN_FUZZ", "1"))
