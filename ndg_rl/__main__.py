"""The entry point of `python -m ndg_rl`, which runs `ndg` and is the form that `torchrun -m` requires."""

from ndg_rl.cli import main

raise SystemExit(main())
