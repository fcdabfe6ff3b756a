"""Given `PARENT_PID COMMAND...`, it becomes the command, which dies when its parent does.

A script rather than a `preexec_fn`, which can deadlock in a parent that has threads.
"""

import ctypes
import os
import signal
import sys

_PR_SET_PDEATHSIG = 1

if __name__ == "__main__":
    parent, *command = sys.argv[1:]
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    if os.getppid() == int(parent):  # Otherwise it died before the line above took effect.
        os.execvp(command[0], command)
