"""Published methods, a file or a folder each. The core never imports them: it finds them in `METHODS`.

A method's `__init__.py` describes it, with no torch (see `arch/method.py`). `module.py` has its layers, and
`hooks.py` its part of the optimizer's step.
"""

import importlib
import pkgutil

for _method in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_method.name}")
