import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

TESTS = Path(__file__).parents[1]


def run_processes(*arguments):
    """Run Python with gloo on loopback, ending all of its processes if they hang."""
    environment = {
        **os.environ,
        "PYTHONPATH": os.pathsep.join([str(TESTS / "processes"), str(TESTS), str(TESTS.parent)]),
        "MASTER_ADDR": "127.0.0.1",
    }
    environment |= {"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {}
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(
        [sys.executable, *map(str, arguments)], env=environment, start_new_session=True, **output
    ) as process:
        try:
            text = process.communicate(timeout=400)[0]
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            text = f"It hung.\n{process.communicate()[0]}"
    assert process.returncode == 0, text[-6000:]


@pytest.mark.parametrize(("strategy", "world"), [("ddp", 3), ("ddp_spawn", 2)])
def test_several_processes(strategy, world):
    run_processes(TESTS / "distributed_scenarios.py", strategy, world)
    assert len(list(Path().glob("checked-*"))) == world
    assert len(list(Path().glob("edges-*"))) == (world if strategy == "ddp" else 0)
    assert len(list(Path("logs").glob("events*"))) == 1
    assert EventAccumulator("logs").Reload().Images("val_selective/curves")


def test_tensor_parallel_peers_count_once_and_fsdp2_is_repaired():
    if not hasattr(pytest.importorskip("pytorch_lightning.strategies"), "ModelParallelStrategy"):
        pytest.skip("this Lightning has no ModelParallelStrategy")
    run_processes(TESTS / "distributed_scenarios.py", "tensor", 2)
    assert len(list(Path().glob("peers-*"))) == len(list(Path().glob("sharded-*"))) == 2
