"""Where this package is installed."""

from pathlib import Path

PACKAGE_ROOT = Path(__file__).parent
# The folder from which `harness` and `envs` are imported: a checkout, or site-packages.
IMPORT_ROOT = PACKAGE_ROOT.parent
