"""With this folder on PYTHONPATH, a process and all that it starts have the simulated device."""

import simulated_device

simulated_device.install()
