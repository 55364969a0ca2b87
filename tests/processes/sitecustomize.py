"""Python imports this at the start of each process of `run_processes`.

Gloo lets go of a collective's tensors on a thread of its own. If Python has begun to shut down by then, the process
aborts although its work is done (pytorch/pytorch#190489). So each process waits for that thread before it ends.
"""

import atexit
import time

atexit.register(time.sleep, 1)
