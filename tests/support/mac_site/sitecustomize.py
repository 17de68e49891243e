"""`pytest --as-mac` puts this folder on the path of every process that the tests start."""

from support import as_mac

as_mac.patch_on_import()
