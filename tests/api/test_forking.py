"""A child that is forked while another thread is inside ckptfs can use ckptfs too."""

import subprocess
import sys
import textwrap

import numpy as np
import pytest

PRELUDE = """
import os, signal, sys, threading, time
{early}
import ckptfs

store, inside = sys.argv[1], threading.Event()

def pause():
    if not inside.is_set():
        inside.set()
        time.sleep(0.3)

def pause_in_import(name):
    sys.addaudithook(lambda event, args: event == "exec" and name in getattr(args[0], "co_filename", "") and pause())

def in_child(work):
    if not (pid := os.fork()):
        signal.alarm(30)
        work()
        os._exit(0)
    assert os.waitpid(pid, 0)[1] == 0

def race(work):
    threading.Thread(target=work).start()
    assert inside.wait(60)
    in_child(work)

def join():
    for thread in set(threading.enumerate()) - {{threading.current_thread()}}:
        if thread.name.startswith('Thread-'):
            thread.join()

def read():
    assert ckptfs.open(store, "m").tensor("w", 1)[-1] == 299_999

def save():
    ckptfs.open(store, "m").save(os.getpid(), model={{"w": __import__("numpy").arange(300_000.0)}})
"""


@pytest.fixture
def job(run, store):
    run.save(1, model={"w": np.arange(300_000.0)})

    def job(script, early=""):
        code = PRELUDE.format(early=textwrap.dedent(early)) + textwrap.dedent(script) + "\njoin()"
        done = subprocess.run([sys.executable, "-c", code, store], capture_output=True, text=True, timeout=120)
        assert (done.returncode, "Traceback" in done.stderr) == (0, False), done.stderr

    return job


@pytest.mark.parametrize(("module", "work"), [("api/run.py", "read"), ("blosc/", "read"), ("/npz.py", "save")])
def test_during_a_first_import(job, module, work):
    job(f"pause_in_import({module!r}); race({work})")


def test_an_import_that_begins_after_the_wait(job):
    early = "os.register_at_fork(before=lambda: (threading.Thread(target=read).start(), inside.wait(60)))"
    job("pause_in_import('api/run.py'); in_child(read)", early)


def test_while_a_step_is_first_listed(job):
    job("""
        read()
        threading.setprofile(lambda frame, event, _: frame.f_code.co_name == "group_tensors" and pause())
        race(read)
    """)


def test_files_that_are_open_through_fsspec(job):
    job("""
        from ckptfs.api.fsspec.filesystem import CkptfsFileSystem

        files, data = CkptfsFileSystem(store, cache_size=0), os.urandom(24 << 20)
        files.pipe("data", data)
        with files.open("data") as reading, files.open("log", "wb") as writing:
            start = reading.read(5 << 20)
            writing.write(b"once")

            def work():
                assert start + reading.read() == data
                writing.close()

            in_child(work)
        assert files.cat("log") == b"once"
    """)
