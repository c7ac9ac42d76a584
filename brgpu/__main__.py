"""`python -m brgpu`."""

from brgpu.app.cli import main

main()
