"""``python -m tensorvfs`` is ``tvfs``."""

from tensorvfs.cli.main import main

if __name__ == "__main__":
    main()
