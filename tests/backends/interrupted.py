"""A program that forks, or gets Ctrl-C, at chosen points of a first call. It prints how each case ended."""

import faulthandler
import os
import signal
import sys
import tempfile
import threading
import time
import warnings

import torch

import tritonark


def call(size=2):
    packed = tritonark.pack_int4(torch.ones(size, dtype=torch.int8))
    assert packed.eq(0x11).all() and tritonark.backend_for("cpu").name == "triton-cpu"


def status_of(function, *arguments):
    """In a fork."""
    if not (child := os.fork()):
        signal.alarm(120)
        try:
            function(*arguments)
        except BaseException:
            sys.excepthook(*sys.exc_info())
            os._exit(1)
        os._exit(0)
    return os.waitpid(child, 0)[1]


def on_reaching(place, action):
    """`place` is a module about to be imported, the file of a compiler that is lowering a kernel, or a function()."""
    reached = []

    def arrive(is_there):
        if is_there and not reached:
            reached.append(place)
            action()

    class Finder:
        def find_spec(self, name, *_):
            arrive(name == place)

    def profile(frame, *_):
        name = frame.f_code.co_name
        arrive(place == f"{name}()" or (place in frame.f_code.co_filename and name == "make_ttcir"))

    sys.meta_path.insert(0, Finder())
    if "/" in place:
        os.environ["TRITON_CACHE_DIR"] = tempfile.mkdtemp(dir=os.environ["TRITON_CACHE_DIR"])  # an empty one
    if "/" in place or place.endswith("()"):
        sys.setprofile(profile)
        threading.setprofile(profile)


def press():
    signal.raise_signal(signal.SIGINT)


def throw():
    raise KeyboardInterrupt


def interrupted(place, how):
    on_reaching(place, how)
    try:
        call()
    except KeyboardInterrupt:
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
        return call()
    raise AssertionError("nothing interrupted the call")


def ctrl_c(place):
    interrupted(place, press)


def exception(place):
    interrupted(place, throw)


def fork(place):
    """The thread runs no torch op of its own, since PyTorch does not outlive a fork within an op's first use."""
    there, past = threading.Event(), threading.Event()

    def in_child():
        assert past.is_set()
        call()

    on_reaching(place, lambda: (there.set(), time.sleep(0.2), past.set()))
    (thread := threading.Thread(target=tritonark.pack_int4, args=[torch.ones(2, dtype=torch.int8)])).start()
    assert there.wait(60) and status_of(in_child) == 0
    thread.join()
    call()


def fork_with_threads(_place):
    torch.set_num_threads(2)
    call(1 << 20)
    assert status_of(call, 1 << 20) == 0
    call(1 << 20)


def fork_during_a_search(_place):
    from tritonark.autotune._tune import searching

    def is_free():
        assert searching.acquire(blocking=False)

    (thread := threading.Thread(target=searching.acquire)).start()
    thread.join()
    assert status_of(is_free) == 0


if __name__ == "__main__":
    faulthandler.enable()
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts by ignoring it
    warnings.filterwarnings("ignore", ".*fork", DeprecationWarning)
    assert "triton" not in sys.modules
    for case in sys.argv[1:]:
        name, _, place = case.partition(":")
        print(f"{case} ended with {status_of(globals()[name], place)}", flush=True)
