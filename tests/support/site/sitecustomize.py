"""For the tests' own Airflows. A fifth of a service's start goes on looking for garbage in vain."""

import gc

gc.set_threshold(50_000, 20, 20)
