"""One of the two processes of `test_sharding.test_two_processes`. It holds half of the costs."""

import sys

import jax
import numpy as np

import jsoftmin as jsm

if __name__ == "__main__":
    address, index = f"127.0.0.1:{sys.argv[1]}", int(sys.argv[2])
    jax.config.update("jax_platforms", "cpu")
    jax.distributed.initialize(
        address, 2, index, coordinator_bind_address=address, cluster_detection_method="deactivate"
    )
    own = np.split(np.random.default_rng(0).random((600, 7), np.float32), 2)[index]
    rows = jax.NamedSharding(jax.make_mesh((2,), ("hosts",)), jax.P("hosts"))
    result = jsm.calibrate(jax.make_array_from_process_local_data(rows, own), 0.1)
    print(result.inv_temp, result.rank, result.num_instances)
