"""`python -m probegate`, which is the form that torchrun and accelerate can launch."""

from probegate.cli import main

raise SystemExit(main())
