"""Runs the fidnet command on the fake GPU, in a process of its own."""

from fidnet_runtime.cli import main
from tests.fake_gpu import install_fake_gpu

with install_fake_gpu():
    main()
