"""Waiting for what other processes do in their own time."""

import gc
import time

import psutil


def eventually(condition):
    deadline = time.monotonic() + 200  # for a busy machine
    while not condition() and time.monotonic() < deadline:
        gc.collect()
        time.sleep(0.02)
    return condition()


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
