"""``python -m pyg_sets`` is the ``pyg-sets`` command, in the form that ``torchrun -m`` takes."""

from pyg_sets.cli import main

if __name__ == "__main__":
    raise SystemExit(main())
