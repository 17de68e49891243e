"""`python -m pyrite.client.gateway FD NAME LIMIT`, as the daemon starts it.

FD is one end of a socket pair. Its first byte brings the listening socket, and each byte is sent
back as a sign of life. NAME is the gateway's name at the pool, and LIMIT the most that it may
lease. Standard input brings the settings, as one line of JSON, so that the key is in no command
line or environment. Its end means that the daemon has gone.
"""

import os
import sys

# Python's own allocator keeps a whole megabyte for as long as one object in it lives, so memory
# would stay taken after a request of many small values. It can be switched off only at start.
if os.environ.get("PYTHONMALLOC") != "malloc":
    os.execve(sys.executable, sys.orig_argv, os.environ | {"PYTHONMALLOC": "malloc"})
else:
    from pyrite.client.gateway.server import main

    main()
