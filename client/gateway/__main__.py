"""`python -m pyrite.client.gateway FD NAME LIMIT`, as the daemon starts it.

FD is one end of a socket pair. Its first byte brings the listening socket, and each byte is sent
back as a sign of life. NAME is the gateway's name at the pool, and LIMIT the most that it may
lease. Standard input brings the settings, as one line of JSON, so that the key is in no command
line or environment. Its end means that the daemon has gone.
"""

from pyrite.client.gateway.server import main

main()
