"""The batched dialogue simulator, and its Gymnasium, TorchRL and PettingZoo adapters.

Exports are imported lazily, so that using Gymnasium never imports TorchRL.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
