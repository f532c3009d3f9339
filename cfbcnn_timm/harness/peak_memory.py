"""The size and peak training memory of a model. Run as a module, it measures one model in a new process."""

import gc
import json
import os
import resource
import signal
import subprocess
import sys
from dataclasses import asdict, replace
from pathlib import Path
from typing import NamedTuple

import cloudpickle
import torch

from ..runtime.devices import is_out_of_memory
from ..runtime.distributed import DistributedContext
from ..runtime.errors import UserError
from .plugins import Plugins
from .workload import ProfileTarget, Workload

OUT_OF_MEMORY_EXIT_CODE = 3
LAUNCHER_VARIABLE_PREFIXES = ("RANK", "LOCAL_", "WORLD_", "MASTER_", "GROUP_", "ROLE_", "TORCHELASTIC_", "ACCELERATE_")


class Footprint(NamedTuple):
    peak_bytes: int
    parameter_count: int
    flop_count: int


def measure_footprint(target: ProfileTarget, context: DistributedContext) -> Footprint | None:
    """Return the footprint of the worst rank, or None on every rank if any runs out of memory.

    Each rank runs without DDP, where an allocation failure cannot block the other ranks.
    """
    # Only a new process shows the peak resident size of one model, and survives the kernel's out-of-memory killer.
    measure = measure_in_subprocess if context.device.type == "cpu" else measure_in_process
    footprints = context.all_gather([measure(target, context)])
    return None if None in footprints else max(filter(None, footprints))


def measure_in_process(
    target: ProfileTarget, context: DistributedContext, world_size: int | None = None
) -> Footprint | None:
    """Measure on this device alone, with the memory that DDP would add at `world_size`. Return None if it runs out."""
    device, uses_ddp, baseline_bytes = context.device, (world_size or context.world_size) > 1, 0
    gc.collect()
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        baseline_bytes = torch.cuda.memory_allocated(device)
    try:
        target = replace(target, cuda_graph=target.cuda_graph and not uses_ddp)
        with Workload(target, context.create_single_process_context()) as workload:
            _buckets = [p.detach().clone() for p in workload.stages.parameters() if uses_ddp and p.requires_grad]
            # The first step creates the optimizer's state, and a CUDA graph is captured within the first ten.
            for _ in range(2 if device.type == "cpu" else 10):
                workload.train_batch()
        peak_bytes = get_peak_memory_bytes(device) - baseline_bytes
        return Footprint(peak_bytes, sum(p.numel() for p in workload.network.parameters()), workload.count_flops())
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        return None


def measure_in_subprocess(target: ProfileTarget, context: DistributedContext) -> Footprint | None:
    environment = {name: value for name, value in os.environ.items() if not name.startswith(LAUNCHER_VARIABLE_PREFIXES)}
    environment |= {"ACCELERATE_USE_CPU": "1", "OMP_NUM_THREADS": str(torch.get_num_threads())}
    command = [sys.executable, "-m", __name__, json.dumps(asdict(target)), context.precision, str(context.world_size)]
    environment["PYTHONPATH"] = os.pathsep.join(sys.path)  # where the plugins' modules were found
    plugins = Plugins.find_used(target.arguments.get("pooling"), target.arguments.get("backbones", ()))
    process = subprocess.run(
        command, input=cloudpickle.dumps(plugins), env=environment, capture_output=True, check=False
    )
    if process.returncode in (OUT_OF_MEMORY_EXIT_CODE, -signal.SIGKILL):
        return None
    if process.returncode:
        stderr_message = (
            process.stderr.decode(errors="replace").strip().rpartition("\n")[2] or f"exit status {process.returncode}"
        )
        cause = signal.strsignal(-process.returncode) if process.returncode < 0 else stderr_message
        raise UserError(f"cannot profile {target.arguments['model_name']}: {cause}")
    return Footprint(*json.loads(process.stdout.splitlines()[-1]))


def get_peak_memory_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    if sys.platform == "linux":  # where getrusage would report the parent's peak as the child's
        return 1024 * int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


if __name__ == "__main__":
    cloudpickle.load(sys.stdin.buffer).register_missing()  # from the parent process, never from a file
    target = ProfileTarget(**json.loads(sys.argv[1]))
    if not (footprint := measure_in_process(target, DistributedContext(sys.argv[2]), int(sys.argv[3]))):
        sys.exit(OUT_OF_MEMORY_EXIT_CODE)
    print(json.dumps(footprint), flush=True)
    os._exit(0)  # the interpreter's teardown takes over a second with torch loaded
