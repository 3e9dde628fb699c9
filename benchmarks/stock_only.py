"""Imported first by the peers. Except for QLoRA they use no bitsandbytes, which would cost them
memory, and whose import fetches a kernel from the Hub."""

import sys

if "--nf4" not in sys.argv:
    sys.modules["bitsandbytes"] = None
