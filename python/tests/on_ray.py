"""What `test_ray.py` runs, in a network of its own."""

import atexit
import gc
import os
import signal
import sys
import threading
import time

import pytest
import ray
import torch
from ray.experimental import set_target_for_ref, wait_tensor_freed
from ray.experimental.rdt.util import get_tensor_transport_manager


def free_as_ray_does():
    transport = get_tensor_transport_manager("TENSORDUCT")
    transport.garbage_collect(left_over.hex(), None, [])
    print("freed at exit")


# Before the import, so that it runs after the package's own handler.
late_thread = threading.Thread(target=lambda: (is_exiting.wait(), free_as_ray_does()), daemon=True)
is_exiting = threading.Event()
atexit.register(lambda: (is_exiting.set(), late_thread.join()))
late_thread.start()

import tensorduct.ray  # noqa: E402, F401

DEVICE = sys.argv[1]


def ramp(count):
    return torch.arange(count, dtype=torch.float32, device=DEVICE)


def small_ones():
    awkward = [ramp(12).view(3, 4).T.bfloat16(), torch.complex(ramp(3), ramp(3)).conj()]
    return [*awkward, ramp(0), ramp(1)[0] + 7, ramp(4) > 1]


@ray.remote(enable_tensor_transport=True, num_gpus=0.2 if DEVICE == "cuda" else 0, num_cpus=0)
class Actor:
    @ray.method(tensor_transport="tensorduct")
    def make(self, count):
        self.kept = ramp(count)
        others = [ramp(0), ramp(12).view(3, 4).T.bfloat16()]
        return {"a": self.kept, "tied": self.kept.detach(), "others": others, "step": count}

    @ray.method(tensor_transport="tensorduct")
    def nothing(self):
        return "no tensors"

    @ray.method(tensor_transport="tensorduct")
    def few(self):
        return small_ones()

    def check(self, value, count):
        assert torch.equal(value["a"], ramp(count)) and value["step"] == count
        assert value["tied"].data_ptr() == value["a"].data_ptr()
        assert torch.equal(value["others"][1], ramp(12).view(3, 4).T.bfloat16())
        return True

    def echo(self, value):
        return value

    def is_freed(self):
        wait_tensor_freed(self.kept, 60)
        self.kept.untyped_storage().resize_(0)
        return not get_tensor_transport_manager("TENSORDUCT")._published

    def pid(self):
        return os.getpid()


ray.init(num_cpus=2, include_dashboard=False)
source, reader = Actor.remote(), Actor.remote()

# An object is read twice, by an actor and by the driver, and then freed.
made = source.make.remote(1_000_000)
assert ray.get([reader.check.remote(made, 1_000_000) for _ in range(2)]) == [True, True]
assert torch.equal(ray.get(made)["a"], ramp(1_000_000))
rooms = [torch.empty_like(ramp(1_000_000)) for _ in range(2)]
rooms += [ramp(0), torch.empty(4, 3, dtype=torch.bfloat16, device=DEVICE)]
set_target_for_ref(made, rooms)
assert ray.get(made)["tied"] is rooms[1] and torch.equal(rooms[1], ramp(1_000_000))
del made
gc.collect()
assert ray.get(source.is_freed.remote())
assert ray.get(reader.echo.remote(source.nothing.remote())) == "no tensors"
assert torch.equal(
    ray.get(reader.echo.remote(ray.put(ramp(5), _tensor_transport="tensorduct"))), ramp(5)
)

# Small host tensors go with Ray's message. They, too, keep their values, and can have targets.
made, expected = source.few.remote(), small_ones()
torch.testing.assert_close(ray.get(reader.echo.remote(made)), expected, rtol=0, atol=0)
rooms = [torch.empty(each.shape, dtype=each.dtype, device=DEVICE) for each in expected]
set_target_for_ref(made, rooms)
assert all(got is room for got, room in zip(ray.get(made), rooms, strict=True))
torch.testing.assert_close(rooms, expected, rtol=0, atol=0)
assert ray.get(reader.check.remote(source.make.remote(10), 10))

# Its actor dies during a read. The reader gets an error, and lives on.
made, pid = source.make.remote(10), ray.get(source.pid.remote())
os.kill(pid, signal.SIGSTOP)
checked = reader.check.remote(made, 10)
time.sleep(0.5)
os.kill(pid, signal.SIGKILL)
with pytest.raises(ray.exceptions.RayError):
    ray.get(checked, timeout=50)
left_over = ray.put(ramp(100_000), _tensor_transport="tensorduct")
assert torch.equal(ray.get(reader.echo.remote(left_over)), ramp(100_000))
print("all held")
