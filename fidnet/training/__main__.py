"""Lets torchrun start the command with -m fidnet.training."""

from fidnet.training.command import main

if __name__ == "__main__":
    main()
