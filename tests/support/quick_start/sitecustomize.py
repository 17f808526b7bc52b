"""Python imports this file first in each process that a test starts.

The tests start hundreds of replicas. Half the CPU of each start would go to kubernetes_asyncio,
whose packages import a class for every kind of Kubernetes object, although aioleader uses only two
small modules. Here those packages run their `__init__.py` only when one of its names is asked for.
All the code that aioleader calls is still the real one. The tests that open a cluster in pytest's
own process, and those of packaging, import the client as users do.
"""

import gc
import sys
from importlib import import_module
from importlib.machinery import PathFinder, SourceFileLoader

PACKAGES = {"kubernetes_asyncio", "kubernetes_asyncio.client"}


class DeferredPackage(SourceFileLoader):
    @classmethod
    def find_spec(cls, name, path, target=None):
        if name not in PACKAGES or not (spec := PathFinder.find_spec(name, path)):
            return None
        spec.loader = cls(name, spec.origin)
        return spec

    def exec_module(self, module):
        def find_attribute(name):
            if name == "Configuration":
                return import_module("kubernetes_asyncio.client.configuration").Configuration
            if name.startswith("__") and name not in ("__all__", "__version__"):
                raise AttributeError(name)
            del module.__getattr__
            SourceFileLoader.exec_module(self, module)
            return getattr(module, name)

        module.__getattr__ = find_attribute


sys.meta_path.insert(0, DeferredPackage)
gc.set_threshold(20_000)  # At the default of 700, the imports alone set off 200 collections.
