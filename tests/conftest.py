import os

import jax

import jaxdist as jd

for name in ("RANK", "WORLD_SIZE"):
    os.environ.pop(name, None)
if not os.environ.get("JAXDIST_TEST_ON_ACCELERATORS"):
    jd.simulate_devices(12)
    # These programs are tiny, so compiling is nearly all of the suite's time.
    jax.config.update("jax_disable_most_optimizations", True)
