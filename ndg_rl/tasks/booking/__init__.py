"""The restaurant booking task (Shi et al. 2019). Only the module `task` imports torch."""
